"""Compiles each new grammar in a child process before a node gets it.

A thread would not be enough. A long chain of references overflows llguidance's stack, which kills the process. And only
a process can have its time and memory limited.
"""

import hashlib
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.json_schema import OPTIONS, Json, is_lenient
from pdserve.router.text.grammars.repair import locate_problem, repair_schema
from pdserve.router.text.grammars.unions import rewrite_unions
from pdserve.router.text.threads import FairThreadPool, current_tenant

MAX_COMPILE_S = 10
_MAX_MEMORY_BYTES = 2 << 30
# This is a small part of the stack that a node's threads have, so a grammar that passes here is safe there.
_STACK_BYTES = 1 << 20
_MAX_CACHED_BYTES = 16 << 20
# Recognizes GBNF. llguidance's own check mistakes Lark that begins with `?start:` for GBNF.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

_THREADS = FairThreadPool("grammar", threads=3, per_tenant=2)  # Each thread has its own child process.
_thread_state = threading.local()


class GrammarError(Exception):
    """The grammar is invalid, or is too large or complex for a node."""


class _GrammarCache:
    """An LRU cache of the grammars that have passed. Most clients send the same few again and again."""

    def __init__(self) -> None:
        self._grammars: OrderedDict[bytes, str] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: bytes) -> str | None:
        if key in self._grammars:
            self._grammars.move_to_end(key)
        return self._grammars.get(key)

    def add(self, key: bytes, grammar: str) -> None:
        if key not in self._grammars:
            self._grammars[key] = grammar
            self._size_bytes += len(grammar)
        while self._size_bytes > _MAX_CACHED_BYTES:
            _, evicted = self._grammars.popitem(last=False)
            self._size_bytes -= len(evicted)


_passed_grammars = _GrammarCache()


async def check_grammar(parts: list[Json]) -> str:
    """Returns the grammar as a node takes it, or raises `GrammarError`."""
    job = msgspec.json.encode(parts)
    # The cache is per tenant, because the speed of a hit would tell one tenant what another has sent.
    key = current_tenant.get().to_bytes(8) + hashlib.sha256(job).digest()
    grammar = _passed_grammars.get(key)
    if grammar is None:
        grammar = await _THREADS.run(lambda: _compile_or_loosen(job, parts))
        _passed_grammars.add(key, grammar)
    return grammar


def _compile_or_loosen(job: bytes, parts: list[Json]) -> str:
    try:
        return _compile_in_child(job)
    except GrammarError:
        if not any(map(is_lenient, parts)):
            raise
    # Lenient schemas never fail a request, even if they are too large or crash the compiler.
    return _compile_in_child(msgspec.json.encode([_only_type(part) if is_lenient(part) else part for part in parts]))


def _only_type(part: Json) -> Json:
    schema = part["json_schema"]
    return {**part, "json_schema": {keyword: schema[keyword] for keyword in (OPTIONS, "type") if keyword in schema}}


def _check_size(grammar: bytes) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise GrammarError(f"it comes to {len(grammar)} bytes, over the limit of {MAX_GRAMMAR_BYTES}")


def _compile_in_child(job: bytes) -> str:
    _check_size(job)
    child: subprocess.Popen[bytes] | None = getattr(_thread_state, "child", None)
    if child is None or child.poll() is not None:
        # The child exits when its input closes, which happens when this process ends. Its own session keeps Ctrl-C
        # from reaching it.
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        _thread_state.child = child
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(job + b"\n")
        child.stdin.flush()
    line = child.stdout.readline()
    if not line:
        child.communicate()
        if child.returncode >= 0:
            raise RuntimeError(f"the process that checks grammars ended with status {child.returncode}")
        if child.returncode == -signal.SIGALRM:
            raise GrammarError(f"it takes over {MAX_COMPILE_S} s to compile")
        raise GrammarError("it is too deep or too complex")
    grammar, problem = msgspec.json.decode(line, type=tuple[str, str])
    if problem:
        raise GrammarError(problem)
    return grammar


def _compile(job: bytes) -> tuple[str, str]:
    """Returns the grammar as a node takes it, and an error message, which is empty if the grammar is valid."""
    try:
        parts = msgspec.json.decode(job)
        for part in parts:
            if _GBNF_RULE.search(part.get("lark_grammar", "")):
                part["lark_grammar"] = gbnf_to_lark(part["lark_grammar"])
            if is_lenient(part):
                repair_schema(part["json_schema"])
            elif "json_schema" in part:
                rewrite_unions(part["json_schema"])
        grammar = msgspec.json.encode({"grammars": parts})
        _check_size(grammar)
        problem = LLMatcher.validate_grammar(grammar.decode())
        return grammar.decode(), problem and _with_location(problem, parts)
    # The converter from GBNF can raise anything, and a Rust panic is not an `Exception`.
    except BaseException as error:
        message = str(error) or type(error).__name__
        return "", message.encode(errors="replace").decode()


def _with_location(problem: str, parts: list[Json]) -> str:
    for part in parts:
        if "json_schema" in part and not is_lenient(part) and (pointer := locate_problem(part["json_schema"], problem)):
            return f"{pointer}: {problem}"
    return problem


def _run_child() -> None:
    for limit, max_value in ((resource.RLIMIT_AS, _MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # The hard limit is lower already.
            resource.setrlimit(limit, (max_value, max_value))
    os.nice(5)  # The router's streams have priority over this work.
    threading.stack_size(_STACK_BYTES)
    # The converter from GBNF prints, which must not get among the replies.
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr
    with ThreadPoolExecutor(1) as thread:
        for job in sys.stdin.buffer:
            signal.alarm(MAX_COMPILE_S)
            result = thread.submit(_compile, job).result()
            signal.alarm(0)
            replies.write(msgspec.json.encode(result) + b"\n")
            replies.flush()


if __name__ == "__main__":
    _run_child()
