"""A converted tokenizer.model gives the ids that SentencePiece itself gives."""

import json
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer

from pdserve.common.errors import UserError
from pdserve.common.hub import sentencepiece

LINES = [line for path in (json.__file__, json.decoder.__file__) for line in Path(path).read_text().splitlines(True)]
PIECES = 900


def convert(path, settings, added_ids):
    return sentencepiece.convert(path.read_bytes(), path, settings, added_ids)


def train(folder, **changes):
    """A small model of the kind that ERNIE has."""
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "user_defined_symbols": [*"0123456789", "<|end_of_sentence|>", "▁<think>"],
        "vocab_size": PIECES,
        "hard_vocab_limit": False,
        "minloglevel": 2,
    }
    corpus = iter([*LINES, *["文心一言是大模型。"] * 20])
    SentencePieceTrainer.train(sentence_iterator=corpus, model_prefix=str(folder / "tokenizer"), **options | changes)
    return folder / "tokenizer.model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pieces"))


def test_text_gets_sentencepiece_s_ids_and_comes_back_unchanged(model):
    tokenizer, oracle = Tokenizer.from_str(convert(model, {}, {})), SentencePieceProcessor(str(model))
    unseen = Path(json.encoder.__file__).read_text()
    for text in [
        *LINES,
        unseen,
        "文心是 2025 年的模型🙂\t\n",
        " a <think>b<|end_of_sentence|>",
        "<0x41>",
        " " * 37,
        "",
    ]:
        ids = tokenizer.encode(text).ids
        assert ids == oracle.encode(text)
        assert tokenizer.decode(ids) == text


def test_added_and_special_tokens_keep_their_ids(model):
    settings = {
        "sep_token": {"content": "<|end_of_sentence|>"},
        "cls_token": "<not in the vocabulary>",
        "added_tokens_decoder": {str(PIECES + 1): {"content": "<tool_call>", "special": False}},
    }
    tokenizer = Tokenizer.from_str(convert(model, settings, {"<|IMAGE|>": PIECES}))
    ids = tokenizer.encode("<|IMAGE|><tool_call></s><|end_of_sentence|>").ids
    assert ids == [PIECES, PIECES + 1, 2, SentencePieceProcessor(str(model)).piece_to_id("<|end_of_sentence|>")]
    assert tokenizer.decode(ids) == "<tool_call>"


@pytest.mark.parametrize(
    ("settings", "added", "words"),
    [
        ({}, {"<new>": 7}, "'<new>' is added as token 7"),
        ({}, {"<new>": "7"}, "not valid"),
        ({"additional_special_tokens": 5}, {}, "not valid"),
        ({"add_bos_token": True}, {}, "adds tokens around text"),
    ],
)
def test_settings_that_do_not_fit_are_refused(model, settings, added, words):
    with pytest.raises(UserError, match=words):
        convert(model, settings, added)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "unigram"}, "is not BPE"),
        ({"normalization_rule_name": "nfkc"}, "normalizes text"),
        ({"add_dummy_prefix": True}, "adds a space"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, change, words):
    with pytest.raises(UserError, match=words):
        convert(train(tmp_path, **change), {}, {})


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"\n\x03\n\x01\xff"])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match=r"tokenizer\.model"):
        convert(tmp_path / "tokenizer.model", {}, {})
