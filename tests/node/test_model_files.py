import json
import math

import pytest
from safetensors import safe_open

from pdserve.common.errors import UserError
from pdserve.common.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role
from pdserve.engine.models.config import read_config
from pdserve.node import model_files
from pdserve.node.config import NodeConfig
from pdserve.node.model_files import with_model_files
from tests.reference.checkpoints import TINY, write_tiny


@pytest.mark.parametrize("name", [name for name in TINY if not TINY[name].get("num_nextn_predict_layers")])
def test_the_count_of_weights_is_just_under_the_checkpoints(tmp_path, name):
    with safe_open(write_tiny(tmp_path, name) / "model.safetensors", "numpy") as file:
        stored = sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    assert 0.98 * stored < read_config(TINY[name]).num_weights <= stored


def test_nodes_whose_weights_cannot_fit_a_cpus_memory_are_refused(tmp_path, monkeypatch):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(TINY["qwen3"] | shape | heads | {"tie_word_embeddings": False}))
    monkeypatch.setattr(model_files, "available_memory_bytes", lambda: 40e9)

    def prepare(nodes, **engine):
        settings = ModelSettings(str(tmp_path)), EngineSettings(**engine), NodeSettings(), ClusterSettings()
        return with_model_files(NodeConfig(Role.MIXED, *settings), nodes).files

    with pytest.raises(UserError, match=r"32\.8 GB of memory in each of 2 nodes, and 40\.0 GB is free; try fewer"):
        prepare(2, backend="paddle", device="cpu")
    assert prepare(1, backend="paddle", device="cpu")
    assert prepare(2, backend="paddle", device="cpu", quantization="wint4")
    assert prepare(8, backend="paddle", device="xpu:0")
    assert prepare(8, backend="sim")


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ({"cache_transfer_protocol": "ipc, nvlink"}, "some of ipc, rdma, ucx, tcp, not 'nvlink'"),
        ({"max_model_len": 4097}, "above the model's limit, 4096"),
    ],
)
def test_what_an_engine_would_find_only_after_loading_is_refused_before_there_are_weights(tmp_path, engine, words):
    (tmp_path / "config.json").write_text(json.dumps(TINY["llama"]))
    settings = ModelSettings(str(tmp_path)), EngineSettings(**engine), NodeSettings(), ClusterSettings()
    with pytest.raises(UserError, match=words):
        with_model_files(NodeConfig(Role.MIXED, *settings))
