"""How configs ask for sliding windows, and what windowed layers do beyond giving the logits of transformers."""

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.engine.models.config import read_config
from tests.engine.test_backends import PROMPT, assert_close, logits_in_chunks
from tests.engine.test_sharding import distance
from tests.reference.checkpoints import TINY, recorded_logits, tiny_config, write_tiny
from tests.support.backends import EVERYWHERE, fill_with_nan, open_backend
from tests.support.steps import Pool

FULL = "full_attention"
SLIDING = "sliding_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9}


@pytest.mark.parametrize(
    ("name", "change", "windows"),
    [
        ("mistral", {}, [40, 40, 40]),
        ("mistral", {"sliding_window": None}, [None, None, None]),
        ("mistral", {"sliding_window": 4096}, [None, None, None]),  # This covers the whole context.
        ("mistral", {"layer_types": [FULL, SLIDING, SLIDING]}, [None, 40, 40]),
        ("qwen2-window", {"max_window_layers": 1}, [None, 21, 21]),
        ("qwen2-window", {"max_window_layers": 3}, [None, None, None]),
        ("qwen2-window", {"use_sliding_window": False}, [None, None, None]),
        ("qwen2-window", {"sliding_window": None}, [None, None, None]),
        ("qwen2-window", {"layer_types": [SLIDING, FULL, FULL]}, [21, None, None]),
        ("qwen3", {**QWEN_WINDOW, "max_window_layers": 2}, [None, None, 9]),
        ("qwen3_moe", {**QWEN_WINDOW, "max_window_layers": 2}, [9, 9, 9]),
        ("gemma3_text", {"sliding_window_pattern": 3}, [24, 24, None]),
        ("gemma3_text", {"layer_types": [FULL, FULL, SLIDING]}, [None, None, 24]),
        ("gpt_oss", {}, [35, None, 35]),
    ],
)
def test_each_family_says_in_its_own_way_which_layers_have_a_window(name, change, windows):
    spec = read_config(tiny_config(name) | {"num_hidden_layers": 3} | change)
    assert [layer.mixer.window for layer in spec.layers] == windows


def test_mistral_without_a_window_is_llama():
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    assert read_config(TINY["llama"] | mistral) == read_config(TINY["llama"])


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"layer_types": [SLIDING]}, "1 layer_types for 2 layers"),
        ("qwen2-window", {"use_sliding_window": False, "layer_types": [SLIDING] * 3}, SLIDING),
        ("gpt_oss", {"layer_types": [FULL, "chunked_attention"]}, "chunked_attention"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
    ],
)
def test_an_unsupported_config_is_refused(name, change, words):
    with pytest.raises(UserError, match=words):
        read_config(tiny_config(name) | change)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_lent_partial_window_page_carries_nothing_of_its_previous_owner(tmp_path, where):
    backend = open_backend(write_tiny(tmp_path, "gemma3"), where)
    fill_with_nan(backend.pool, range(64))
    item = Pool(backend).sequence(PROMPT).up_to(19, sampling=None, seal=True)
    backend.launch([item]).result()
    content = bytearray(3 * backend.pool.block_bytes)
    backend.pool.read([item.blocks[-1], *item.window_blocks[-2:]], memoryview(content))
    by_token = np.frombuffer(content, np.uint8).reshape(3, 2, 2, 2, 16, -1)  # [block, kv_head, layer, k|v, token, byte]
    assert not by_token[..., 3:, :].any()
    assert by_token[..., :3, :].any(axis=-1).all()


@pytest.mark.parametrize("where", EVERYWHERE)
def test_drafts_attend_to_windows_of_their_own(tmp_path, where):
    backend = open_backend(write_tiny(tmp_path, "gemma3"), where)
    fill_with_nan(backend.pool, range(64))
    sequence = Pool(backend).sequence(PROMPT)
    backend.logits([sequence.up_to(147, sampling=None, table_id=1)])
    assert_close(backend.logits([sequence.up_to(150, drafts=2, table_id=1)]), "gemma3", backend, slice(-3, None))


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_fp8_kv_gives_nearly_the_same_logits(tmp_path, name, where):
    backend = open_backend(write_tiny(tmp_path, name), where, kv_cache_dtype="fp8")
    expected, _ = recorded_logits(name)
    assert 0.005 < distance(logits_in_chunks(backend, PROMPT), expected) < 0.15
