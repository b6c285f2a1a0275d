"""The grammar process: what kills it or holds it up harms no sequence but the one to blame."""

import contextlib
import json
import os
import shutil
import signal
import threading
from unittest.mock import Mock

import msgspec
import numpy as np
import psutil
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from pdserve.common.hub.download import ModelFiles
from pdserve.engine.logits import grammars as module
from pdserve.engine.logits.grammars import GrammarClient, MaskRequest
from pdserve.engine.logits.matcher import Matchers, Server
from pdserve.engine.logits.matching import Advance, Batch, Match
from pdserve.engine.peer_socket import PeerSocket, make_endpoints
from tests.reference.checkpoints import VOCAB
from tests.support.client import wait_until
from tests.support.rules import THINK, write_byte_model

ALPHABET = LLMatcher.grammar_from_regex("abcdef")
_OTHERS_PROCESSES = set()  # Engines that earlier tests ran in this process have grammar processes too.


@pytest.fixture
def open_grammars():
    before = psutil.Process().children()
    _OTHERS_PROCESSES.update(before)
    yield lambda folder: GrammarClient(ModelFiles(folder, ""), VOCAB)
    for child in set(psutil.Process().children()) - set(before):
        child.kill()
    wait_until(lambda: not its_process())


@pytest.fixture
def grammars(open_grammars, tmp_path):
    return open_grammars(write_byte_model(tmp_path))


def ask(grammars, sequence, source, text=b""):
    request = MaskRequest(sequence, source, list(text), range(len(text)))
    grammars.request([request])
    return request.reply


def next_tokens(match):
    assert not match.error
    return np.flatnonzero(np.unpackbits(np.frombuffer(match.allowed, np.uint8), bitorder="little")).tolist()


def next_bytes(answer):
    return bytes(next_tokens(answer.result(100)))


def its_process():
    """Those that earlier tests have killed have no command line."""
    found = []
    for child in set(psutil.Process().children()) - _OTHERS_PROCESSES:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "pdserve.engine.logits.matcher" in child.cmdline():
                found.append(child)
    return found


def test_the_process_starts_at_the_first_request_and_its_death_loses_nothing(grammars):
    assert not its_process()
    assert [next_bytes(ask(grammars, number, ALPHABET, b"ab")) for number in (1, 2)] == [b"c", b"c"]
    (process,) = its_process()
    process.suspend()
    unanswered = ask(grammars, 1, ALPHABET, b"abc")
    process.kill()
    assert next_bytes(unanswered) == b"d"
    assert next_bytes(ask(grammars, 2, ALPHABET, b"abcd")) == b"e"


def test_a_process_that_dies_before_it_connects_is_noticed(grammars, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module.sys, "executable", shutil.which("false"))
        assert ask(grammars, 1, ALPHABET).result(20).error
    assert next_bytes(ask(grammars, 2, ALPHABET)) == b"a"


def test_the_process_ends_with_its_engine():
    ours, theirs = make_endpoints()
    process = module._spawn(theirs)
    os.close(theirs.lifeline_fd)
    os.close(ours.lifeline_fd)
    assert process.wait(100) == 0


def test_every_process_has_the_tokenizer_that_the_node_started_with(grammars, tmp_path):
    path = tmp_path / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    assert next_bytes(ask(grammars, 1, ALPHABET)) == b"a"
    path.unlink()
    its_process()[0].kill()
    assert next_bytes(ask(grammars, 2, ALPHABET)) == b"a"


def test_a_request_that_cannot_be_sent_fails_and_the_others_go_on(grammars):
    assert next_bytes(ask(grammars, 1, ALPHABET, b"a")) == b"b"
    its_process()[0].suspend()
    waiting = ask(grammars, 1, ALPHABET, b"ab")
    assert "UnicodeEncodeError" in ask(grammars, 2, "\ud800").result(20).error
    assert next_bytes(waiting) == b"c"


def test_a_process_that_cannot_start_fails_the_request_and_is_tried_again(grammars, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module.subprocess, "Popen", Mock(side_effect=MemoryError))
        assert "MemoryError" in ask(grammars, 1, ALPHABET).result(20).error
    assert next_bytes(ask(grammars, 2, ALPHABET)) == b"a"


def test_a_process_that_hangs_is_replaced(grammars, monkeypatch):
    assert next_bytes(ask(grammars, 1, ALPHABET)) == b"a"
    (process,) = its_process()
    process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(module, "_MAX_REPLY_S", 0.5)
    answer = ask(grammars, 1, ALPHABET, b"a")
    wait_until(lambda: not process.is_running(), what="its end")
    monkeypatch.undo()
    assert next_bytes(answer) == b"b"


def test_a_grammar_that_crashes_the_process_fails_alone(grammars):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(60_000)}
    bottomless = json.dumps({"grammars": [{"json_schema": {"$defs": links | {"d60000": {}}, "$ref": "#/$defs/d0"}}]})
    answers = [ask(grammars, number, source) for number, source in enumerate([ALPHABET, bottomless, ALPHABET])]
    assert answers[1].result(100).error == "it takes too much time or memory"
    assert [next_bytes(answers[0]), next_bytes(answers[2])] == [b"a", b"a"]
    assert next_bytes(ask(grammars, 0, ALPHABET, b"a")) == b"b"


def test_a_grammar_that_grows_slower_with_each_token_fails(grammars):
    ambiguous = "start: s\ns: /[a-z]/" + "".join(f' | s s "{number}"?' for number in range(60))
    errors = (ask(grammars, 1, ambiguous, b"a" * length).result(100).error for length in range(50))
    assert "it may be ambiguous" in next(filter(None, errors))


def with_marked_spaces(normalizer=None, pre_tokenizer=None):
    """As SentencePiece's are converted."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@pytest.mark.parametrize("kind", ["byte-level", "prepend", "metaspace"])
def test_text_that_a_grammar_forces_is_not_changed_by_the_tokenizer(tmp_path, kind):
    path, text = str(write_byte_model(tmp_path) / "tokenizer.json"), "[a a  e\u0301]"
    if kind == "byte-level":
        tokenizer = Tokenizer.from_file(path)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(True)
    elif kind == "prepend":
        tokenizer = with_marked_spaces(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))
    else:
        tokenizer = with_marked_spaces(normalizers.NFKC(), pre_tokenizers.Metaspace())
    tokenizer.save(path)
    matchers, tokens = Matchers(ModelFiles(tmp_path, ""), tokenizer.get_vocab_size()), []
    matcher = matchers.start(f"start: {json.dumps(text)}")
    while not (match := matchers.advance(matcher, Advance(0, "", tokens[-1:]))).may_end:
        tokens.append(next_tokens(match)[0])
    assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("rule", "tokens"),
    [('"<|end|>"', [*b"<|end|>"]), ("/a<think>b/", [*b"a<think>b"]), ('"a" <think> "b"', [ord("a"), THINK, ord("b")])],
)
def test_forced_text_that_spells_a_special_token_is_written_as_text(tmp_path, rule, tokens):
    matchers = Matchers(ModelFiles(write_byte_model(tmp_path), ""), VOCAB)
    matcher = matchers.start(f"start: {rule}")
    for done, token in enumerate(tokens):
        assert next_tokens(matchers.advance(matcher, Advance(0, "", tokens[:done][-1:]))) == [token]
    assert matchers.advance(matcher, Advance(0, "", tokens[-1:])).may_end


def test_a_tokenizer_whose_tokens_have_no_bytes_is_named(open_grammars, tiny_model):
    assert "tokenizer cannot be used with grammars" in ask(open_grammars(tiny_model), 1, ALPHABET).result(100).error


@pytest.mark.parametrize("stuck_in", ["start", "advance"])
def test_one_tenants_slow_grammars_hold_up_no_other_tenants(tmp_path, stuck_in):
    ours, theirs = map(PeerSocket, make_endpoints())
    server = Server(theirs, ModelFiles(write_byte_model(tmp_path), ""), VOCAB)
    released = threading.Event()
    slow = LLMatcher.grammar_from_regex("a+")
    start, advance = server._matchers.start, server._matchers.advance
    if stuck_in == "start":
        server._matchers.start = lambda source: (source == slow and released.wait(), start(source))[1]
    else:
        server._matchers.advance = lambda matcher, job: (
            job.tenant and job.tokens and released.wait(),
            advance(matcher, job),
        )[1]

    def serve():
        with contextlib.suppress(EOFError):
            server.run()
        theirs.close()

    def exchange(advances, expected):
        ours.send(msgspec.msgpack.encode(Batch(advances, [])))
        answered = []
        while len(answered) < expected:
            answered += msgspec.msgpack.decode(ours.receive(30), type=list[Match])
        return [match.sequence for match in answered]

    threading.Thread(target=serve, daemon=True).start()
    try:
        exchange([Advance(number, slow, [], tenant=1) for number in range(8)], 0 if stuck_in == "start" else 8)
        if stuck_in == "advance":
            exchange([Advance(number, "", [ord("a")], tenant=1) for number in range(8)], 0)
        assert exchange([Advance(99, ALPHABET, [])], 1) == [99]
        assert exchange([Advance(99, "", [ord("a")])], 1) == [99]
    finally:
        released.set()
    assert len(exchange([], 8)) == 8
    ours.close()
