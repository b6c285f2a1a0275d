"""ERNIE's -Paddle checkpoints give the logits of the same weights in Hugging Face's layout, or are refused."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pdserve.common.errors import UserError
from tests.engine.test_backends import REFERENCE, assert_close, logits_in_chunks
from tests.engine.test_sharding import distance, run_ranks
from tests.reference.checkpoints import reference_prompt, write_tiny, write_tiny_paddle
from tests.support.backends import EVERYWHERE, open_backend

EMBEDDING = "ernie.embed_tokens.weight"


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("stored_as", ["U16", "BF16"])
@pytest.mark.parametrize("name", ["ernie4_5", "ernie4_5_moe"])
def test_logits_match_transformers(tmp_path, name, stored_as, where):
    backend = open_backend(write_tiny_paddle(tmp_path, name, stored_as=stored_as), where)
    assert_close(logits_in_chunks(backend, reference_prompt(256)), name, backend)


@pytest.mark.parametrize(("size", "whole_experts"), [(2, True), (4, False)])
def test_ranks_read_their_slices_of_fused_tensors_and_routers_may_be_float32(tmp_path, size, whole_experts):
    path = write_tiny_paddle(tmp_path, "ernie4_5_moe") / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith((".gate.weight", "correction_bias"))]:
        tensors[name] = (tensors[name].astype(np.uint32) << 16).view(np.float32)
    save_file(tensors, path)
    assert distance(run_ranks(tmp_path, size, whole_experts)[0], REFERENCE["ernie4_5_moe"][-1]) < 1e-4


@pytest.mark.parametrize("tied", [False, None, True])
def test_the_head_is_its_own_unless_the_config_ties_it(tmp_path, tied):
    def add_head(tensors):
        return tensors | {"lm_head.weight": tensors[EMBEDDING][::-1].T}

    logits, _ = run_ranks(write_tiny_paddle(tmp_path, "ernie4_5_moe", change=add_head, tie_word_embeddings=tied), 2)
    assert distance(logits if tied else logits[::-1], REFERENCE["ernie4_5_moe"][-1]) < 1e-4


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (
            {"change": lambda tensors: tensors | {"model.norm.weight": tensors["ernie.norm.weight"]}},
            "layout is unclear",
        ),
        ({"change": lambda tensors: {name: bits.T for name, bits in tensors.items()}}, "It is transposed"),
        ({"change": lambda tensors: tensors | {"ernie.layers.1.mlp.gate.weight_1": tensors[EMBEDDING]}}, "weight_1"),
        ({"stored_as": "I16"}, "of type I16"),
        ({"tie_word_embeddings": None}, "no tensor lm_head.weight"),
        ({"model_type": "llama", "architectures": None}, "ERNIE's tensor names, but config.json says llama"),
        ({"is_quantized": True}, "is_quantized"),
        ({"use_rmsnorm": False}, "use_rmsnorm"),
        ({"moe_num_experts": [8, 8]}, "moe_num_experts"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, how, words):
    with pytest.raises(UserError, match=words):
        open_backend(write_tiny_paddle(tmp_path, "ernie4_5_moe", **how))


def test_a_key_on_whose_default_the_two_libraries_differ_must_be_given(tmp_path):
    config = (write_tiny_paddle(tmp_path, "ernie4_5") / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace("rope_theta", "other"))
    with pytest.raises(UserError, match="must give rope_theta"):
        open_backend(tmp_path)


def test_uint16_is_not_taken_for_bfloat16_in_other_checkpoints(tmp_path):
    path = write_tiny(tmp_path, "ernie4_5") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"BF16"', b' "U16"'))
    with pytest.raises(UserError, match="of type U16"):
        open_backend(tmp_path)
