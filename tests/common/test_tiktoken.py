"""A converted tiktoken.model gives the ids that tiktoken's rule gives."""

import base64
import json

import pytest
from tokenizers import Tokenizer

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.router.text.model import ServedModel

WORDS = ["bc", "ab", "abc", " abc", "xyz", "12", "123", "1234", "'s", "中文", "aB"]
TOKENS = [*(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS)]
END = len(TOKENS) + 2
SETTINGS = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {END: {"content": "<|im_end|>"}, END + 3: {"content": "<think>", "special": False}},
    "eos_token": "<|im_end|>",
}


def write_model(folder, tokens=TOKENS, **settings):
    lines = [f"{base64.b64encode(token).decode()} {token_id}\n" for token_id, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokens) + 256}))
    return ModelFiles(folder, "")


@pytest.mark.parametrize(
    "pieces",
    [
        ["abc", "d", " abc"],
        ["xyz", " ", "x", "y", "z", "z"],  # A whole word is a token even if no two tokens make it up.
        ["123", "4"],
        ["a", "B"],
        ["a", "中文", "b"],
        ["\x00", "\x7f", " ", " abc"],
    ],
)
def test_text_is_cut_into_kimi_s_words_and_merged_by_rank(tmp_path, pieces):
    tokenizer = Tokenizer.from_str(write_model(tmp_path).read_tokenizer())
    ids = tokenizer.encode("".join(pieces)).ids
    assert ids == [TOKENS.index(piece.encode()) for piece in pieces]
    assert tokenizer.decode(ids) == "".join(pieces)


def test_a_router_has_the_added_tokens_under_their_ids(tmp_path):
    model = ServedModel.load(write_model(tmp_path), "kimi")
    assert model.encode(["<think>ab<|im_end|>"], add_special_tokens=True) == [[END + 3, TOKENS.index(b"ab"), END]]
    assert model.eos_token_ids == {END}
    assert END + 3 not in model.special_token_ids


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"auto_map": None}, "is not Kimi's tokenizer"),
        ({"added_tokens_decoder": []}, "added tokens beside .* are not valid"),
        ({"added_tokens_decoder": {5: {"content": "<s>"}}}, "'<s>' is added as token 5"),
        ({"tokens": TOKENS[1:]}, "some of its tokens are missing"),
        ({"tokens": [b""]}, "cannot read .* as a tiktoken vocabulary"),
    ],
)
def test_another_or_a_damaged_tokenizer_is_refused(tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        write_model(tmp_path, **change).read_tokenizer()
