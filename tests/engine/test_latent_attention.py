"""What is particular to latent attention. test_families.py and test_predictor.py compare it with transformers."""

import numpy as np
import pytest

from benchmarks.shapes import SHAPES
from pdserve.common.errors import UserError
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.capacity import block_layout
from pdserve.engine.backends.limits import check_cuda_limits
from pdserve.engine.models.config import read_config
from pdserve.engine.models.shard import Shard
from pdserve.engine.quantization.matrix import E4M3
from tests.engine.test_backends import PROMPT, assert_close, item, logits_in_chunks
from tests.engine.test_sharding import distance
from tests.reference.checkpoints import recorded_logits, tiny_config, write_tiny
from tests.reference.tensors import from_bfloat16, to_bfloat16
from tests.support.backends import EVERYWHERE, fill_with_nan, open_backend

WITH_FP8_KV = [where for where in EVERYWHERE if where.id != "paddle-gpu"]
LITE = "deepseek_v2_lite"


def read_block(backend, block):
    """Returns [layer, token, byte]."""
    content = bytearray(backend.pool.block_bytes)
    backend.pool.read([block], memoryview(content))
    return np.frombuffer(content, np.uint8).reshape(2, 16, -1)


@pytest.mark.parametrize("shape", ["deepseek-v2-lite", "deepseek-v3-4-layers"])
@pytest.mark.parametrize(("kv_cache_dtype", "value_bytes"), [("auto", 2), ("fp8", 1)])
def test_deepseek_caches_576_values_for_each_token_and_layer_on_any_rank(shape, kv_cache_dtype, value_bytes):
    spec = read_config(SHAPES[shape])
    for shard in (Shard(), Shard(rank=3, size=4)):
        layout = block_layout(spec.sharded(shard), EngineSettings(block_size=16, kv_cache_dtype=kv_cache_dtype))
        assert layout.shards == range(1)
        assert layout.block_bytes == 576 * 16 * len(spec.layers) * value_bytes


@pytest.mark.parametrize("where", WITH_FP8_KV)
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_sealed_block_has_the_latent_and_the_rotated_key_and_nothing_else(tmp_path, where, kv_cache_dtype):
    backend = open_backend(write_tiny(tmp_path, LITE), where, kv_cache_dtype=kv_cache_dtype)
    fill_with_nan(backend.pool, [4, 5])
    backend.launch([item(PROMPT, 0, 19, [4, 5], sampling=None, seal=True)]).result()
    content = read_block(backend, 5)
    assert not content[:, 3:].any()
    if kv_cache_dtype == "fp8":
        rows = E4M3[content[:, :3]]
    elif backend.dtype == "float32":
        rows = content[:, :3].view(np.float32)
    else:
        rows = from_bfloat16(content[:, :3].view(np.uint16))
    assert rows.shape == (2, 3, 128 + 64)
    # The latent comes first, and is cached without its norm's weight.
    assert np.sqrt((rows[..., :128] ** 2).mean(-1)) == pytest.approx(1, rel=0.02)
    assert rows[..., 128:].std() > 0.5


@pytest.mark.parametrize("where", WITH_FP8_KV)
def test_fp8_kv_stays_near_transformers_whatever_the_sizes_of_the_latents_and_the_keys(tmp_path, where):
    def run(*, latent=0, rotated=0, key_scale=None):
        """Multiplies the latent and the keys' rotated part by these powers of two, which other weights undo."""

        def stretch(tensors):
            for layer in range(2):
                prefix = f"model.layers.{layer}.self_attn"
                modules = ("kv_a_layernorm", "kv_b_proj", "kv_a_proj_with_mqa", "q_b_proj")
                gain, kv_up, kv_down, q_up = found = [from_bfloat16(tensors[f"{prefix}.{m}.weight"]) for m in modules]
                gain *= 2.0**latent
                kv_up /= 2.0**latent
                kv_down[-64:] *= 2.0**rotated
                q_up.reshape(4, 256, -1)[:, -64:] /= 2.0**rotated
                for module, values in zip(modules, found, strict=True):
                    tensors[f"{prefix}.{module}.weight"] = to_bfloat16(values)
                if key_scale:
                    tensors[f"{prefix}.k_scale"] = np.array([key_scale], np.float32)
            return tensors

        folder = write_tiny(tmp_path / f"{latent} {rotated} {key_scale}", "glm4_moe_lite", change=stretch)
        logits = logits_in_chunks(open_backend(folder, where, kv_cache_dtype="fp8", max_num_seqs=2), PROMPT)
        return distance(logits, recorded_logits("glm4_moe_lite")[0])

    assert 0.01 < run(latent=-10, key_scale=1e-3) < 0.12
    assert 0.01 < run(rotated=9, key_scale=6.0) < 0.12
    assert 0.2 < run(rotated=9) < np.inf  # Without the checkpoint's scale, the keys saturate.


def test_paddle_gives_the_same_logits_if_it_expands_a_few_heads_at_a_time(tmp_path, monkeypatch):
    from pdserve.engine.backends.paddle import latent_attention

    # The chunk that ends at 100 then takes three of its four heads at once.
    monkeypatch.setattr(latent_attention, "_MAX_EXPANDED_VALUES", 3 * 100 * (192 + 128))
    backend = open_backend(write_tiny(tmp_path, LITE))
    assert_close(backend.logits([item(PROMPT, 0, 100, list(range(7)))]), LITE, backend, [3])


def test_kimi_k2_is_deepseek_v3_under_another_name():
    config = tiny_config("deepseek_v3")
    assert read_config(config | {"model_type": "kimi_k2"}) == read_config(config)


def test_glm_takes_its_dense_layers_from_mlp_layer_types():
    spec = read_config(tiny_config("glm4_moe_lite") | {"mlp_layer_types": ["sparse", "dense"]})
    assert [type(layer.mlp).__name__ for layer in spec.layers] == ["MoESpec", "MLPSpec"]


def yarn(**keys):
    return {"rope_scaling": {"type": "yarn", "factor": 4, **keys}}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek_v3", {"qk_rope_head_dim": 63}, "even qk_rope_head_dim"),
        ("deepseek_v3", {"q_lora_rank": 0}, "q_lora_rank"),
        ("deepseek_v3", yarn(mscale=0.7), "only one of YaRN's"),
        ("deepseek_v3", yarn(mscale_all_dim=1.0), "only one of YaRN's"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v2", {"q_lora_rank": None}, "attention_bias to True.*without q_lora_rank"),
        ("glm4_moe_lite", {"first_k_dense_replace": 0}, "first_k_dense_replace"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, change, words):
    with pytest.raises(UserError, match=words):
        read_config(tiny_config(name) | change)


@pytest.mark.parametrize("change", [{"kv_lora_rank": 768}, {"qk_rope_head_dim": 48}, {"v_head_dim": 24}], ids=str)
def test_cuda_refuses_sizes_that_its_kernels_do_not_take(change):
    with pytest.raises(UserError, match=f"takes a {next(iter(change))} among"):
        check_cuda_limits(read_config(tiny_config(LITE) | change), EngineSettings())
