"""What a node fetches from the hub, and what it refuses before it fetches any weights."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from pdserve.common.errors import UserError
from pdserve.common.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role
from pdserve.node import model_files
from pdserve.node.config import NodeConfig
from tests.reference.checkpoints import write_tiny
from tests.reference.drafts import PREDICTING, write_predicting_paddle
from tests.support.hub import NAME, running_hub

MTP = '{"method": "mtp"}'
FIRST = "model-00001-of-00002.safetensors"
SECOND = "model-00002-of-00002.safetensors"


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def repo(tmp_path):
    return write_tiny(tmp_path / "repo", shards=2)


def fetch(**engine):
    settings = EngineSettings(**{"backend": "paddle", "device": "cpu"} | engine)
    config = NodeConfig(Role.MIXED, ModelSettings(NAME), settings, NodeSettings(), ClusterSettings())
    return model_files.with_model_files(config).files


def rename_in_index(repo, old, new):
    index = repo / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(json.dumps(old), json.dumps(new)))


@pytest.mark.parametrize("name", ["mtp.safetensors", "parts/two[2].safetensors"])
def test_exactly_what_the_index_names_is_fetched(hub, repo, name, monkeypatch):
    (repo / "parts").mkdir()
    shutil.copy(repo / SECOND, repo / name)
    rename_in_index(repo, SECOND, name)
    hub.push(repo)
    assert (fetch().folder / name).read_bytes() == (repo / name).read_bytes()
    assert hub.downloaded_weights() == [FIRST, name]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch().has_weights()


def test_a_single_file_wins_over_an_index_that_was_left_behind(hub, repo):
    write_tiny(repo)
    (repo / SECOND).unlink()
    hub.push(repo)
    assert fetch().has_weights()
    assert hub.downloaded_weights() == ["model.safetensors"]


@pytest.mark.parametrize("speculation", [None, MTP, '{"method": "mtp", "model": "mtp"}'])
def test_the_predictor_s_folder_is_fetched_only_for_drafts(hub, tmp_path, speculation):
    hub.push(write_predicting_paddle(tmp_path / "repo"))
    fetch(speculative_config=speculation)
    assert hub.downloaded_weights() == ["model.safetensors", "mtp/model.safetensors"][: 2 if speculation else 1]


def test_a_predictor_among_the_model_s_own_tensors_needs_no_folder(hub, tmp_path):
    hub.push(write_tiny(tmp_path / "repo", "glm4_moe", shards=2, **PREDICTING["glm4_moe"]))
    assert fetch(speculative_config=MTP).has_weights()


def test_a_simulated_node_fetches_no_weights(hub, repo):
    hub.push(repo)
    fetch(backend="sim")
    assert hub.downloaded_weights() == []


def assert_refused(hub, repo, words, **engine):
    hub.push(repo)
    with pytest.raises(UserError, match=words):
        fetch(**engine)
    assert hub.downloaded_weights() == []


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "a/../../b", "", "a\0b"])
def test_a_name_that_leaves_the_folder_is_refused(hub, repo, name):
    rename_in_index(repo, SECOND, name)
    assert_refused(hub, repo, "which is not a file inside its folder")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (SECOND, f"names '{SECOND}', which the hub does not have"),
        ("model.safetensors.index.json", "neither model.safetensors nor an index"),
        ("tokenizer.json", "tokenizer.json is missing"),
    ],
)
def test_a_missing_file_is_found_before_the_download(hub, repo, name, words):
    (repo / name).unlink()
    assert_refused(hub, repo, words)


def test_an_index_that_does_not_fit_the_config_is_found_before_the_download(hub, tmp_path):
    assert_refused(hub, write_tiny(tmp_path / "repo", shards=2, num_hidden_layers=3), "2 decoder layers")


def test_a_missing_predictor_is_found_before_the_download(hub, tmp_path):
    def without_predictor(tensors):
        return {name: tensor for name, tensor in tensors.items() if ".mtp_" not in name}

    name = "ernie4_5_moe"
    repo = write_tiny(tmp_path / "repo", name, shards=2, change=without_predictor, **PREDICTING[name])
    assert_refused(hub, repo, "neither mtp/model.safetensors nor", speculative_config=MTP)
    assert_refused(hub, repo, "'nowhere' is not a folder", speculative_config='{"method": "mtp", "model": "nowhere"}')


def test_a_full_disk_is_found_before_the_download(hub, repo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=100_000))
    assert_refused(hub, repo, "GB is free; make room, or set HF_HOME")


def test_what_a_backend_cannot_run_is_found_before_the_download(hub, repo, tmp_path, monkeypatch):
    assert_refused(hub, repo, "not supported on a CPU", dtype="bfloat16")
    monkeypatch.setattr(model_files, "choose_backend", lambda _: "cuda")
    assert_refused(hub, repo, "not float32", dtype="float32")
    assert_refused(hub, write_tiny(tmp_path / "narrow", head_dim=80), "this model's is 80")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate"),
        ("gpt_oss", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_an_unsupported_option_of_each_kind_of_model_is_refused_first(hub, tmp_path, name, change, words):
    hub.push(write_tiny(tmp_path / "repo", name, shards=2, **change))
    with pytest.raises(UserError, match=words):
        fetch()
    assert hub.downloaded_weights() == []


def test_mistral_s_second_copy_of_the_weights_is_left_on_the_hub(hub, tmp_path):
    repo = write_tiny(tmp_path / "repo", "mistral", shards=2)
    shutil.copy(repo / FIRST, repo / "consolidated.safetensors")
    hub.push(repo)
    assert fetch().has_weights()
    assert hub.downloaded_weights() == [FIRST, SECOND]
