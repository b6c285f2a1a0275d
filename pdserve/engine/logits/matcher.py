"""The grammar process, which runs llguidance for an engine.

In the engine's own process llguidance would hold the GIL: for a second to load a vocabulary, and at times to consume a
token. And a grammar that exhausted the stack or the memory would end the whole node.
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
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from pdserve.common.arithmetic import ceil_div
from pdserve.common.hub.download import ModelFiles
from pdserve.engine.logits.matching import AHEAD_S, Advance, Batch, Match, Setup
from pdserve.engine.peer_socket import Endpoint, PeerSocket

# llguidance needs one token that ends a text. Sequences have different stop tokens, so it gets one that no model has.
_END_TOKEN = "<|pdserve:end-of-grammar|>"
_MAX_ERROR_CHARS = 500
_MAX_COMPILED_GRAMMARS = 16
_COMPILER_THREADS = 2
_MASK_THREADS = 4
_THREAD_STACK_BYTES = 32 << 20
# This many recent tenants keep their threads. The threads of other tenants end once their work is done.
_MAX_RECENT_TENANTS = 16
# If a tenant's masks are not done after this long, another of its threads joins in.
_ADD_THREAD_AFTER_S = 0.002
# The CPU time that one token may take. Masks take under 10 ms. But an ambiguous grammar can stay within llguidance's
# limits while it grows slower with each token, and a few of those would occupy every thread.
_MAX_TOKEN_S = 0.25


def _literal_tokenizer(tokenizer_json: str) -> Tokenizer:
    """Returns the tokenizer without the stages that change text.

    Where a grammar leaves no choice, the mask comes from tokenizing the forced text, which must stay exactly as it is.
    """
    config = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
    # The only normalizers that stay are those that replace spaces with a marker.
    normalizers = _flatten_stage(config.get("normalizer"), "normalizers")
    space_markers = [normalizer for normalizer in normalizers if normalizer.get("pattern") == {"String": " "}]
    config["normalizer"] = {"type": "Sequence", "normalizers": space_markers}
    for pre_tokenizer in _flatten_stage(config.get("pre_tokenizer"), "pretokenizers"):
        pre_tokenizer.update(add_prefix_space=False, prepend_scheme="never")
    return Tokenizer.from_str(json.dumps(config))


def _flatten_stage(stage: dict[str, Any] | None, children_key: str) -> list[dict[str, Any]]:
    """Lists the steps of a tokenizer's stage, which may be a nested sequence of them."""
    if not stage:
        return []
    if children_key not in stage:
        return [stage]
    return [leaf for child in stage[children_key] for leaf in _flatten_stage(child, children_key)]


def _message_for_client(error: str) -> str:
    """Removes a panic's backtrace, which would show the node's paths to the client."""
    without_backtrace, _, _ = error.partition("\n<backtrace>")
    return without_backtrace.removesuffix("\n<non-verbose/>")[:_MAX_ERROR_CHARS]


def _allows(mask: bytes | bytearray, token: int) -> bool:
    return bool(mask[token // 8] & (1 << (token % 8)))


class Matchers:
    """Compiles grammars and computes their masks, for one model's vocabulary."""

    def __init__(self, files: ModelFiles, vocab_size: int) -> None:
        tokenizer = _literal_tokenizer(files.read_tokenizer())
        tokenizer.add_special_tokens([_END_TOKEN])
        self._end_token: int = tokenizer.get_vocab()[_END_TOKEN]
        self._vocabulary = LLTokenizer(
            tokenizer.to_str(), n_vocab=max(vocab_size, self._end_token + 1), eos_token=self._end_token
        )
        self._mask_bytes = ceil_div(vocab_size, 32) * 4
        self._compile_cached = lru_cache(_MAX_COMPILED_GRAMMARS)(self._compile)

    def start(self, source: str) -> LLMatcher:
        """Returns a new matcher at the beginning of this grammar."""
        return self._compile_cached(source).deep_copy()

    def advance(self, matcher: LLMatcher, advance: Advance) -> Match:
        if advance.tokens:
            matcher.consume_tokens(advance.tokens)
        match = self._compute_match(matcher, advance.sequence)
        if advance.drafts:
            match.ahead = list(self._look_ahead(matcher, match, advance.drafts))
        return match

    def _look_ahead(self, matcher: LLMatcher, match: Match, drafts: list[int]) -> Iterator[Match]:
        """Yields the match after each draft.

        It works on a copy of the matcher, because not every grammar can be rolled back, and none can after an error.
        """
        deadline = time.thread_time() + AHEAD_S
        copy = None
        for token in drafts:
            if match.error or not _allows(match.allowed, token) or time.thread_time() > deadline:
                return
            if copy is None:
                copy = matcher.deep_copy()
            copy.consume_tokens([token])
            match = self._compute_match(copy, match.sequence)
            yield match

    def _compute_match(self, matcher: LLMatcher, sequence: int) -> Match:
        allowed = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            return Match(sequence, error=_message_for_client(matcher.get_error()))
        only_token = self._token_to_spell_special_text(matcher)
        if only_token is not None:
            allowed = bytearray((1 << only_token).to_bytes(len(allowed), "little"))
        may_end = _allows(allowed, self._end_token)
        allowed[self._end_token // 8] &= ~(1 << (self._end_token % 8))
        return Match(sequence, allowed=bytes(allowed[: self._mask_bytes]), may_end=may_end)

    def _token_to_spell_special_text(self, matcher: LLMatcher) -> int | None:
        """If the forced text spells a special token, returns the ordinary token for its first character.

        llguidance would otherwise ask for the special token, and then fail on it.
        """
        forced_bytes = matcher.compute_ff_bytes()
        # The byte 0xFF marks a token that the grammar itself names.
        if not forced_bytes or forced_bytes.startswith(b"\xff"):
            return None
        forced_tokens = matcher.compute_ff_tokens()
        if not forced_tokens or not self._vocabulary.is_special_token(forced_tokens[0]):
            return None
        first_character = forced_bytes.decode(errors="ignore")[0]
        return self._vocabulary.greedy_tokenize(first_character)[0]

    def _compile(self, source: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


@dataclass(slots=True)
class _SequenceState:
    matcher: LLMatcher | None = None
    ended: bool = False


@dataclass(slots=True)
class _Job:
    state: _SequenceState
    advance: Advance


class _TenantThreads:
    """Each tenant has its own threads, so that its heavy grammars hold up no other tenant.

    Compilations have separate threads, so that no mask waits behind one.
    """

    def __init__(self) -> None:
        self.compilers = ThreadPoolExecutor(_COMPILER_THREADS)
        self.maskers = ThreadPoolExecutor(_MASK_THREADS)


class Server:
    def __init__(self, socket: PeerSocket, files: ModelFiles, vocab_size: int) -> None:
        self._socket = socket
        self._send_lock = threading.Lock()
        self._unsent = deque[Match]()
        self._sequences: dict[int, _SequenceState] = {}
        self._matchers: Matchers | None = None
        self._setup_error = ""
        try:
            self._matchers = Matchers(files, vocab_size)
        except Exception as error:  # The libraries raise nothing narrower.
            self._setup_error = f"this model's tokenizer cannot be used with grammars: {str(error)[:_MAX_ERROR_CHARS]}"
        self._threads_of = lru_cache(_MAX_RECENT_TENANTS)(lambda tenant: _TenantThreads())

    def run(self) -> None:
        """Serves until the engine ends, and then raises `EOFError`."""
        decoder = msgspec.msgpack.Decoder(Batch)
        while True:
            data = self._socket.receive()
            if data is not None:
                self._dispatch(decoder.decode(data))

    def _dispatch(self, batch: Batch) -> None:
        mask_jobs_by_tenant: defaultdict[int, deque[_Job]] = defaultdict(deque)
        for advance in batch.advances:
            job = _Job(state=self._sequences.setdefault(advance.sequence, _SequenceState()), advance=advance)
            if advance.source:
                self._threads_of(advance.tenant).compilers.submit(self._work, deque([job]))
            else:
                mask_jobs_by_tenant[advance.tenant].append(job)
        for sequence in batch.ended:
            if state := self._sequences.pop(sequence, None):
                state.ended = True
        # The tenant with the fewest masks goes first.
        for tenant, jobs in sorted(mask_jobs_by_tenant.items(), key=lambda entry: len(entry[1])):
            self._compute_masks(jobs, self._threads_of(tenant).maskers)

    def _compute_masks(self, jobs: deque[_Job], maskers: ThreadPoolExecutor) -> None:
        """Most masks cost less than a switch of threads, so more threads join in only while work remains."""
        for _ in range(_MASK_THREADS):
            if jobs:
                wait([maskers.submit(self._work, jobs)], timeout=_ADD_THREAD_AFTER_S)
                self._flush()

    def _work(self, jobs: deque[_Job]) -> None:
        """Nobody reads this call's future, so a failure ends the process."""
        try:
            while job := _take(jobs):
                self._unsent.append(self._run_job(job))
            self._flush()
        except BaseException:
            # This may be a panic in Rust. The engine finds out which request caused it.
            traceback.print_exc()
            os._exit(1)

    def _flush(self) -> None:
        with self._send_lock:
            matches = [self._unsent.popleft() for _ in range(len(self._unsent))]
            if matches:
                self._socket.send(msgspec.msgpack.encode(matches))

    def _run_job(self, job: _Job) -> Match:
        state = job.state
        advance = job.advance
        if not self._matchers:
            return Match(advance.sequence, error=self._setup_error)
        if state.ended:
            return Match(advance.sequence, error="its sequence has ended")
        if state.matcher is None:
            state.matcher = self._matchers.start(advance.source)
        started = time.thread_time()
        match = self._matchers.advance(state.matcher, advance)
        num_tokens = max(1, len(advance.tokens)) + len(match.ahead)
        is_first_mask = bool(advance.source)
        if not is_first_mask and time.thread_time() - started > _MAX_TOKEN_S * num_tokens:
            return Match(advance.sequence, error=f"it needs over {_MAX_TOKEN_S} s for a token; it may be ambiguous")
        return match


def _take(jobs: deque[_Job]) -> _Job | None:
    # Testing for emptiness first would not do, because another thread could take the last job in between.
    try:
        return jobs.popleft()
    except IndexError:
        return None


def main() -> None:
    socket = PeerSocket(msgspec.json.decode(sys.stdin.buffer.read(), type=Endpoint))
    # If memory runs out, the kernel should kill this process and not the engine.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(_THREAD_STACK_BYTES)
    with contextlib.suppress(EOFError):  # The engine has ended.
        data = socket.receive()
        assert data is not None
        setup = msgspec.msgpack.decode(data, type=Setup, dec_hook=lambda _, text: Path(text))
        Server(socket, setup.files, setup.vocab_size).run()
    os._exit(0)


if __name__ == "__main__":
    main()
