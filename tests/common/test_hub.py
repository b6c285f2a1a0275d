"""What `find_model` says when it cannot get a model, with the real client against a stand-in for the hub."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles, drop_partial_downloads, find_model
from tests.reference.checkpoints import write_tiny


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It refuses everything, with the status and the error code in `hub.refusal`."""

    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = server.refusal
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((401, "RepoNotFound"), "the hub has no such model"),
        ((403, "GatedRepo"), "is gated: accept its terms on the hub, and set HF_TOKEN"),
        ((404, "RevisionNotFound"), "has no revision 'v9'"),
        ((403, ""), "from the hub: it answered 403 Forbidden$"),
    ],
)
def test_a_refusal_of_the_hub_is_put_in_a_few_words(hub, refusal, words):
    hub.refusal = refusal
    with pytest.raises(UserError, match=words):
        find_model("some/model", "v9", weights=False)


def test_a_hub_that_is_out_of_reach_is_told_from_a_wrong_name(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", "http://127.0.0.1:1")
    with pytest.raises(UserError, match=r"cannot be downloaded from the hub: .*Connection refused$"):
        find_model("some/model", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE forbids"):
        find_model("some/model", weights=False)


@pytest.mark.parametrize("name", ["models/a/b", "llama3:8b", "x" * 300, "~nobody-at-all/model", "./missing", __file__])
def test_what_is_neither_a_folder_nor_a_name_is_not_looked_up(hub, name):
    with pytest.raises(UserError, match=r"is not a folder.* hub name"):
        find_model(name, weights=False)


def test_a_hub_that_never_answers_does_not_hold_up_a_cached_model(hub, monkeypatch, tmp_path):
    cached, commit = tmp_path / "models--some--model", "a" * 40
    (cached / "snapshots" / commit).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
        assert find_model("some/model", weights=False).revision == commit
        with pytest.raises(UserError, match="cannot be downloaded from the hub: timed out"):
            find_model("other/model", weights=False)


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_are_there_only_if_every_shard_is(tmp_path, shards):
    files = ModelFiles(write_tiny(tmp_path, shards=shards), "")
    assert files.has_weights()
    next(tmp_path.glob("*.safetensors")).unlink()
    assert not files.has_weights()


def test_only_this_processs_own_partial_downloads_are_dropped(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (blobs / "5af5.0a1b2c3d.incomplete").touch()
    # Older clients resume a file whose name has no random part.
    with (blobs / "5af5.7b74094f.incomplete").open("wb"), (blobs / "f922.incomplete").open("wb"):
        drop_partial_downloads()
    assert sorted(path.name for path in blobs.iterdir()) == ["5af5.0a1b2c3d.incomplete", "f922.incomplete"]


def test_a_file_is_read_once_and_as_text_mode_would(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    files = ModelFiles(tmp_path, "")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "generation_config.json").write_text('{"temperature": 2}')
    assert files.read_text("chat_template.jinja") == "one\ntwo"
    assert files.read_json("generation_config.json", required=False) == {}


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "tokenizer.json").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(UserError, match=r"tokenizer\.json is larger than the limit of 256 MiB"):
        ModelFiles(tmp_path, "")
