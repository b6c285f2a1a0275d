"""The grammar process, which runs llguidance for an engine.

In the engine's own process it would hold the GIL, for a second to load a vocabulary and at times to take a token, and
a grammar that exhausted its stack or memory would take the node along.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from pdserve.common.arithmetic import ceil_div
from pdserve.common.hub.download import ModelFiles
from pdserve.engine.logits.matching import AHEAD_S, Advance, Match, Opening, Orders

# llguidance needs a token that ends a text. Sequences differ in theirs, so it gets one that no model has.
_END = "<|pdserve:end-of-grammar|>"
_MAX_ERROR_CHARS = 500
_COMPILED_GRAMMARS = 16
_COMPILER_THREADS = 2
_MASK_THREADS = 4
_RECENT_TENANTS = 16  # The threads of others end once their work is done.
_HELP_AFTER_S = 0.002
# Of processor time. Masks take under 10 ms, but an ambiguous grammar can stay within llguidance's limits while it
# grows slower with each token, and a few of those would keep every thread.
_MAX_TOKEN_S = 0.25


def _literal_tokenizer(source: str) -> Tokenizer:
    """Where a grammar leaves no choice, the mask comes from tokenizing its text, which must not change on the way."""

    def parts(stage: dict[str, Any] | None, name: str) -> list[dict[str, Any]]:
        if stage and name in stage:
            return [leaf for part in stage[name] for leaf in parts(part, name)]
        return [stage] if stage else []

    content = json.loads(source) | {"truncation": None, "padding": None}
    spaces = [
        part for part in parts(content.get("normalizer"), "normalizers") if part.get("pattern") == {"String": " "}
    ]
    content["normalizer"] = {"type": "Sequence", "normalizers": spaces}  # What marks spaces is all that stays.
    for part in parts(content.get("pre_tokenizer"), "pretokenizers"):
        part |= {"add_prefix_space": False, "prepend_scheme": "never"}
    return Tokenizer.from_str(json.dumps(content))


def _explain(error: str) -> str:
    """The client gets this, and a panic's backtrace would show it the node's paths."""
    return error.partition("\n<backtrace>")[0].removesuffix("\n<non-verbose/>")[:_MAX_ERROR_CHARS]


class Matchers:
    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        tokenizer = _literal_tokenizer(files.read_tokenizer())
        tokenizer.add_special_tokens([_END])
        self._end: int = tokenizer.get_vocab()[_END]
        self._vocabulary = LLTokenizer(tokenizer.to_str(), max(vocab_size, self._end + 1), self._end)
        self._mask_bytes = ceil_div(vocab_size, 32) * 4
        self._compiled = lru_cache(_COMPILED_GRAMMARS)(self._compile)

    def start(self, source: str) -> LLMatcher:
        return self._compiled(source).deep_copy()

    def advance(self, matcher: LLMatcher, advance: Advance) -> Match:
        if advance.tokens:
            matcher.consume_tokens(advance.tokens)
        match = self._next(matcher, advance.sequence)
        if advance.drafts:
            match.ahead = list(self._look_ahead(matcher, match, advance.drafts))
        return match

    def _look_ahead(self, matcher: LLMatcher, match: Match, drafts: list[int]) -> Iterator[Match]:
        """On a copy, since not every grammar can be rolled back, and none from an error."""
        deadline = time.thread_time() + AHEAD_S
        copy = None
        for token in drafts:
            if match.error or not match.allowed[token // 8] >> token % 8 & 1 or time.thread_time() > deadline:
                return
            copy = copy or matcher.deep_copy()
            copy.consume_tokens([token])
            yield (match := self._next(copy, match.sequence))

    def _next(self, matcher: LLMatcher, sequence: int) -> Match:
        allowed = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            return Match(sequence, error=_explain(matcher.get_error()))
        if (token := self._spelling_token(matcher)) is not None:
            allowed = bytearray((1 << token).to_bytes(len(allowed), "little"))
        byte = self._end // 8
        bit = 1 << self._end % 8
        may_end = bool(allowed[byte] & bit)
        allowed[byte] &= ~bit
        return Match(sequence, bytes(allowed[: self._mask_bytes]), may_end)

    def _spelling_token(self, matcher: LLMatcher) -> int | None:
        """Where forced text spells a special token, llguidance asks for that token, and then fails on it."""
        forced = matcher.compute_ff_bytes()
        if not forced or forced.startswith(b"\xff"):  # That byte marks a token which the grammar itself names.
            return None
        if not any(map(self._vocabulary.is_special_token, matcher.compute_ff_tokens()[:1])):
            return None
        return self._vocabulary.greedy_tokenize(forced.decode(errors="ignore")[0])[0]

    def _compile(self, source: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


@dataclass(slots=True)
class _Slot:
    matcher: LLMatcher | None = None
    ended: bool = False


_Jobs = deque[tuple[_Slot, Advance]]


class _Threads:
    """One tenant's, so that its heavy grammars hold up no other's. No mask waits behind a compilation either."""

    def __init__(self) -> None:
        self.compilers = ThreadPoolExecutor(_COMPILER_THREADS)
        self.maskers = ThreadPoolExecutor(_MASK_THREADS)


class Server:
    def __init__(self, line: Connection, files: ModelFiles, vocab_size: int) -> None:
        self._line = line
        self._sending = threading.Lock()
        self._unsent = deque[Match]()
        self._slots: dict[int, _Slot] = {}
        self._matchers: Matchers | None = None
        try:
            self._matchers = Matchers(files, vocab_size)
        except Exception as error:  # The libraries raise nothing narrower.
            self._problem = f"this model's tokenizer cannot be used with grammars: {str(error)[:_MAX_ERROR_CHARS]}"
        self._threads_of = lru_cache(_RECENT_TENANTS)(lambda tenant: _Threads())

    def run(self) -> None:
        decoder = msgspec.msgpack.Decoder(Orders)
        while True:
            orders = decoder.decode(self._line.recv_bytes())
            masks: defaultdict[int, _Jobs] = defaultdict(deque)  # by tenant
            for advance in orders.advances:
                job = self._slots.setdefault(advance.sequence, _Slot()), advance
                if advance.source:
                    self._threads_of(advance.tenant).compilers.submit(self._work, deque([job]))
                else:
                    masks[advance.tenant].append(job)
            for sequence in orders.ended:
                self._slots.pop(sequence, _Slot()).ended = True
            for tenant, jobs in sorted(masks.items(), key=lambda entry: len(entry[1])):
                self._share_out(jobs, self._threads_of(tenant).maskers)

    def _share_out(self, jobs: _Jobs, maskers: ThreadPoolExecutor) -> None:
        """Most masks cost less than a switch of threads, so more threads join in only while the work lasts."""
        for _ in range(_MASK_THREADS):
            if jobs:
                wait([maskers.submit(self._work, jobs)], _HELP_AFTER_S)
                self._send()

    def _work(self, jobs: _Jobs) -> None:
        """Nobody reads this job's future, so a failure ends the process."""
        try:
            while job := _take(jobs):
                self._unsent.append(self._match(*job))
            self._send()
        except ConnectionError:  # The engine has ended.
            os._exit(0)
        except BaseException:  # such as a panic in Rust. The engine finds out whose it was.
            traceback.print_exc()
            os._exit(1)

    def _send(self) -> None:
        with self._sending:
            if matches := [self._unsent.popleft() for _ in range(len(self._unsent))]:
                self._line.send_bytes(msgspec.msgpack.encode(matches))

    def _match(self, slot: _Slot, advance: Advance) -> Match:
        if not self._matchers:
            return Match(advance.sequence, error=self._problem)
        if slot.ended:
            return Match(advance.sequence, error="its sequence has ended")
        slot.matcher = slot.matcher or self._matchers.start(advance.source)
        began = time.thread_time()
        match = self._matchers.advance(slot.matcher, advance)
        tokens = max(1, len(advance.tokens)) + len(match.ahead)
        if not advance.source and time.thread_time() - began > _MAX_TOKEN_S * tokens:
            return Match(advance.sequence, error=f"it needs over {_MAX_TOKEN_S} s for a token; it may be ambiguous")
        return match


def _take(jobs: _Jobs) -> tuple[_Slot, Advance] | None:
    try:
        return jobs.popleft()
    except IndexError:  # Another thread could empty it between a test and the pop.
        return None


def main() -> None:
    line = Connection(int(sys.argv[1]))
    with contextlib.suppress(OSError):  # If memory runs out, this process is the one to lose.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(32 << 20)
    with contextlib.suppress(EOFError, ConnectionError):  # The engine has ended.
        opening = msgspec.msgpack.decode(line.recv_bytes(), type=Opening, dec_hook=lambda _, text: Path(text))
        Server(line, opening.files, opening.vocab_size).run()
    os._exit(0)


if __name__ == "__main__":
    main()
