"""Tries each new grammar in a child process before a node gets it.

A thread would not do: a long chain of references overflows llguidance's stack, which kills the process, and nothing
else bounds the time and memory that it takes.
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
from typing import Any

import msgspec
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.threads import FairThreads, current_tenant

MAX_COMPILE_S = 10
_MAX_MEMORY_BYTES = 2 << 30
# A small part of what a node's threads have, so that whatever passes here is safe there.
_STACK_BYTES = 1 << 20
_CACHED_BYTES = 16 << 20
# llguidance's own test takes Lark that begins with `?start:` for GBNF.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

_THREADS = FairThreads("grammar", threads=3, per_tenant=2)  # each with a child of its own
_local = threading.local()


class GrammarError(Exception):
    """The grammar is wrong, or too much for a node."""


class _Passed:
    """The grammars that were used last. Most clients send the same few again and again."""

    def __init__(self) -> None:
        self._grammars: OrderedDict[bytes, str] = OrderedDict()
        self._size = 0

    def get(self, key: bytes) -> str | None:
        if key in self._grammars:
            self._grammars.move_to_end(key)
        return self._grammars.get(key)

    def add(self, key: bytes, grammar: str) -> None:
        if key not in self._grammars:
            self._grammars[key] = grammar
            self._size += len(grammar)
        while self._size > _CACHED_BYTES:
            self._size -= len(self._grammars.popitem(last=False)[1])


_passed = _Passed()


async def checked_grammar(parts: list[dict[str, Any]]) -> str:
    """Returns the grammar as a node takes it, or raises `GrammarError`."""
    job = msgspec.json.encode(parts)
    _check_size(job)
    # A hit shows in the time taken, and would tell one key what another has sent.
    key = current_tenant.get().to_bytes(8) + hashlib.sha256(job).digest()
    if (grammar := _passed.get(key)) is None:
        grammar = await _THREADS.run(lambda: _ask_child(job))
        _passed.add(key, grammar)
    return grammar


def _check_size(grammar: bytes) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise GrammarError(f"it comes to {len(grammar)} bytes, over the limit of {MAX_GRAMMAR_BYTES}")


def _ask_child(job: bytes) -> str:
    child: subprocess.Popen[bytes] | None = getattr(_local, "child", None)
    if child is None or child.poll() is not None:
        # It ends when its input closes, as it does with this process. Ctrl-C is not for it.
        command = [sys.executable, "-P", "-m", __name__]
        child = _local.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(job + b"\n")
        child.stdin.flush()
    if not (line := child.stdout.readline()):
        child.communicate()
        if child.returncode >= 0:
            raise RuntimeError(f"the process that checks grammars ended with status {child.returncode}")
        slow = child.returncode == -signal.SIGALRM
        raise GrammarError(f"it takes over {MAX_COMPILE_S} s to compile" if slow else "it is too deep or too complex")
    grammar, problem = msgspec.json.decode(line, type=tuple[str, str])
    if problem:
        raise GrammarError(problem)
    return grammar


def _compile(job: bytes) -> tuple[str, str]:
    try:
        parts = msgspec.json.decode(job)
        for part in parts:
            if _GBNF_RULE.search(part.get("lark_grammar", "")):
                part["lark_grammar"] = gbnf_to_lark(part["lark_grammar"])
        grammar = msgspec.json.encode({"grammars": parts})
        _check_size(grammar)
        return grammar.decode(), LLMatcher.validate_grammar(grammar.decode())
    # The converter from GBNF raises whatever it runs into, and a panic is no `Exception`.
    except BaseException as error:
        return "", (str(error) or type(error).__name__).encode(errors="replace").decode()


def _serve() -> None:
    for limit, most in ((resource.RLIMIT_AS, _MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # It is lower already.
            resource.setrlimit(limit, (most, most))
    os.nice(5)  # Streams come first.
    threading.stack_size(_STACK_BYTES)
    # The converter prints.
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
    _serve()
