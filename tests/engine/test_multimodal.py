"""The language model is found within a multimodal checkpoint, by every part that reads its files."""

import json

import numpy as np
import pytest

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.settings import EngineSettings
from pdserve.engine.models.config import read_config
from pdserve.engine.quantization.choice import choose_quantization
from pdserve.node.download_checks import check_before_download
from pdserve.router.text.model import ServedModel
from tests.engine.test_sharding import run_ranks
from tests.reference.checkpoints import EOS, VOCAB, tiny_config, write_tiny
from tests.reference.tensors import from_bfloat16

NESTED = tiny_config("qwen3_5")
TEXT = NESTED["text_config"]


def nested(outer=None, inner=None):
    return NESTED | {"text_config": TEXT | (inner or {})} | (outer or {})


@pytest.mark.parametrize("level", ["outer", "inner"])
def test_keys_of_the_whole_checkpoint_count_at_either_level(tmp_path, level):
    keys = {"tie_word_embeddings": True, "dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    config = nested(**{level: keys})
    spec = read_config(config)
    assert spec.head.tied
    assert spec.dtype == "float16"
    files = ModelFiles(write_tiny(tmp_path, "qwen3_5", **config), "")
    assert choose_quantization(files, EngineSettings()).format.scheme == "fp8"


def test_the_outer_level_decides_where_both_have_a_key():
    assert not read_config(nested({"tie_word_embeddings": False}, {"tie_word_embeddings": True})).head.tied


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (nested({"text_config": None}), "no valid text_config"),
        (nested({"text_config": [TEXT]}), "no valid text_config"),
        (nested(inner={"model_type": "llama"}), "text_config.model_type to llama"),
        (nested(inner={"hidden_act": "gelu"}), "hidden_act to gelu"),
    ],
)
def test_an_unsupported_text_config_is_refused(config, words):
    with pytest.raises(UserError, match=words):
        read_config(config)


def test_a_router_finds_the_vocabulary_and_the_stop_token(tmp_path):
    model = ServedModel.load(ModelFiles(write_tiny(tmp_path, "qwen3_5"), ""), "tiny")
    assert model.vocab_size == VOCAB
    assert model.eos_token_ids == {EOS}


def test_the_index_is_checked_for_the_language_model_s_layers(tmp_path):
    files = ModelFiles(write_tiny(tmp_path, "qwen3_5", shards=2), "")
    check_before_download(files, read_config(NESTED))
    with pytest.raises(UserError, match="lists tensors of 3 decoder layers"):
        check_before_download(files, read_config(nested(inner={"num_hidden_layers": 4})))


def test_a_text_only_copy_is_the_same_model_but_for_its_encoder(tmp_path):
    def without_vision(tensors):
        return {name.replace("language_model.", ""): bits for name, bits in tensors.items() if "visual" not in name}

    text_only = write_tiny(tmp_path / "text", "qwen3_5", change=without_vision)
    (text_only / "config.json").write_text(json.dumps(TEXT))
    expected, _ = run_ranks(write_tiny(tmp_path / "nested", "qwen3_5"), size=1)
    logits, _ = run_ranks(text_only, size=1)
    assert (logits == expected).all()
    assert read_config(TEXT).digest() == read_config(nested({"vision_config": None})).digest()
    assert read_config(TEXT).digest() != read_config(NESTED).digest()


def test_an_unknown_tensor_is_refused_under_its_stored_name(tmp_path):
    extra = {"model.language_model.extra.weight": np.zeros(1, np.uint16)}
    with pytest.raises(UserError, match=r"does not call for: model\.language_model\.extra"):
        run_ranks(write_tiny(tmp_path, "qwen3_5", change=lambda tensors: tensors | extra), size=1)


def test_stacked_experts_may_be_stored_in_fp32(tmp_path):
    def widen(tensors):
        return {name: from_bfloat16(bits) for name, bits in tensors.items()}

    expected, _ = run_ranks(write_tiny(tmp_path / "bf16", "qwen3_5_moe"), size=1)
    logits, _ = run_ranks(write_tiny(tmp_path / "fp32", "qwen3_5_moe", change=widen), size=1)
    assert (logits == expected).all()
