"""`pdctl tokenizer`, with a tokenizer whose tokens are bytes."""

import json

import pytest
from typer.testing import CliRunner

from pdserve.cli.app import make_app
from pdserve.common.errors import UserError
from tests.router.text.tiny_tokenizers import EOS, load_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return load_tiny_model(folder)


@pytest.fixture
def run(folder, model):
    def run(*flags):
        arguments = ["tokenizer", "-m", str(folder), *flags]
        result = CliRunner().invoke(make_app("tokenizer"), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_what_it_encodes_it_decodes(run, model):
    plain = run("-e", "é!", "--no-add-special-tokens")
    assert json.loads(plain) == list("é!".encode())
    assert json.loads(run("--encode", "é!")) == model.encode(["é!"], add_special_tokens=True)[0]
    assert run("-d", plain) == "é!\n"
    assert run("--decode", f"97,27,{EOS}") == f"a{model.tokenizer.id_to_token(EOS)}\n"


def test_it_describes_and_exports_the_vocabulary(run, model, tmp_path):
    vocabulary = model.tokenizer.get_vocab()
    assert int(run("-vs")) == len(vocabulary)
    info = json.loads(run("-i"))
    assert EOS in info["eos_token_ids"] and EOS in info["special_tokens"].values()
    run("-ve", str(tmp_path / "vocab.json"))
    assert json.loads((tmp_path / "vocab.json").read_bytes()) == vocabulary
    run("--vocab-export", str(tmp_path / "vocab.txt"))
    assert (tmp_path / "vocab.txt").read_text(encoding="utf-8").split("\n")[97] == "97\t'a'"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --encode"),
        (["-d", "1,-2"], "'-2' is not one"),
        (["-d", "999999"], "no token 999999"),
        (["-e", "\udce9"], "--encode is not text"),
        (["-ve", "/no/such/vocab.json"], "cannot write the vocabulary"),
    ],
)
def test_bad_input_fails_by_name(run, flags, cause):
    with pytest.raises(UserError, match=cause):
        run(*flags)
