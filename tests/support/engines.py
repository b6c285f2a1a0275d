"""Real engines in the test's own process, driven through `tick()`. They lend to each other over kvtransfer.

The test's thread plays the routers and the nodes' gRPC side:

    engines = Engines(folder, count=2, speculative_config='{"method": "ngram"}')
    answer = engines.ask(prompt, 20, node=1, prefiller=0)
    assert oracle.agrees(prompt, answer.result())
"""

import itertools
import secrets
import select
import time
from collections import defaultdict
from dataclasses import dataclass, field

from pdserve.common.hub.download import ModelFiles
from pdserve.common.prompt import Prompt
from pdserve.common.sampling import Sampling
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages
from pdserve.engine.assembly import build_engine, open_blocks
from pdserve.engine.backends.base import load_backend
from pdserve.engine.mailbox import QueueMailbox
from pdserve.engine.messages import Purpose
from pdserve.engine.models.config import read_config
from pdserve.engine.models.proposer_choice import choose_proposer
from pdserve.engine.speculation.draft_time import DraftTime
from pdserve.engine.vitals import Vitals
from tests.support.backends import CPU

# Small enough that prompts take several steps, with freed blocks full of NaN so that any use of one shows.
TINY = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 128, "max_num_seqs": 16, "poison_freed_blocks": True}
_TIMEOUT_S = 120


class FreeDrafts(DraftTime):
    """Has a scheduler check drafts whatever they cost, so that no test depends on timing."""

    def added_s(self, *arguments):
        return 0.0


class Node:
    """One engine. `ready` describes it, and `engine.scheduler.load()` has its counts."""

    def __init__(self, folder, where=CPU, **settings):
        files = ModelFiles(folder, "")
        settings = EngineSettings(**TINY | where | settings)
        spec = choose_proposer(read_config(files.read_json("config.json")), settings)
        backend = load_backend(files, spec, settings)
        blocks = open_blocks(settings, spec, backend, token="test", host="127.0.0.1", advertise_host="127.0.0.1")
        self.mailbox = QueueMailbox()
        self.engine, self.ready = build_engine(
            files, settings, spec, backend=backend, blocks=blocks, mailbox=self.mailbox, vitals=Vitals()
        )
        if settings.speculative_config:
            self.engine.scheduler.draft_time = FreeDrafts()

    @property
    def load(self):
        return self.engine.scheduler.load()


@dataclass(eq=False)
class Answer:
    engines: "Engines"
    prompt: list
    max_tokens: int
    salt: bytes
    fields: dict  # further fields of its `Submit`
    media: list  # a span and its pixels for each item
    fetched: list = field(default_factory=list)  # the node that asked, for each item that was asked for
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: dict = field(default_factory=dict)  # by position
    cached: int = 0
    borrowed: int = 0  # positions whose KV came from a lender
    dead_end: str = ""
    is_done: bool = False
    node: Node | None = None
    id: int = 0

    def prompt_of(self, tokens):
        return Prompt(tokens, self.salt, tuple(span for span, _ in self.media)).prefix(len(tokens))

    def give_media(self, node, wanted):
        pixels = {span.hash: pixels for span, pixels in self.media}
        for item_hash in wanted.hashes:
            self.fetched.append(node)
            node.mailbox.put(messages.Media(wanted.id, item_hash, pixels[item_hash]))

    def result(self):
        self.engines.run_until(lambda: self.is_done)
        return self.tokens

    def after(self, count):
        """Runs until it has at least so many tokens, and must not have ended by then."""
        self.engines.run_until(lambda: len(self.tokens) >= count or self.is_done)
        assert not self.is_done
        return self


class Engines:
    """`nodes` are given by their index. `add` starts one with other settings."""

    def __init__(self, folder, count=1, where=CPU, **settings):
        self._folder = folder
        self._where = where
        self.nodes = [Node(folder, where, **settings) for _ in range(count)]
        self._ids = itertools.count(1)
        self._listeners = {}

    def add(self, **settings):
        self.nodes.append(Node(self._folder, self._where, **settings))
        return len(self.nodes) - 1

    def ask(
        self, prompt, max_tokens=12, sampling=None, *, node=0, prefiller=None, holder=None, salt=b"", media=(), **fields
    ):
        """`prefiller` computes the prompt and lends it. `holder` lends only what it has cached."""
        answer = Answer(self, list(prompt), max_tokens, salt, {"sampling": sampling or Sampling(), **fields}, media)
        self._start(answer, node, prefiller, holder)
        return answer

    def resume(self, answer, node, *, prefiller=None, holder=None):
        """Goes on from the answer's tokens on another node, as a router does after a failure."""
        self.cancel(answer)
        self._start(answer, node, prefiller, holder)

    def migrate(self, answer, node):
        """The new node borrows the old one's KV while that decodes on. Returns once the new node has taken over."""
        self._start(answer, node, None, self.nodes.index(answer.node), held=True)
        self.run_until(lambda: answer.node is self.nodes[node] or answer.is_done)

    def cancel(self, answer):
        self._listeners.pop(answer.id, None)
        answer.node.mailbox.put(messages.Cancel(answer.id))

    def settle(self):
        """Runs until no node has a sequence, and sees that every block has been released."""
        self._tick()
        self.run_until(lambda: not any(node.engine.scheduler.lifecycle.sequences for node in self.nodes))
        assert [node.load.kv_blocks_in_use for node in self.nodes] == [0] * len(self.nodes)

    def run_until(self, condition):
        deadline = time.monotonic() + _TIMEOUT_S
        poller = select.poll()
        for node in self.nodes:
            poller.register(node.mailbox, select.POLLIN)
        timeout_s = 0
        while not condition():
            assert time.monotonic() < deadline, "the engines made no progress"
            poller.poll(timeout_s * 1000)
            timeout_s = self._tick()

    def _tick(self):
        timeout_s = min(node.engine.tick() for node in self.nodes)
        for node in self.nodes:
            while node.mailbox.events:
                event = node.mailbox.events.popleft()
                if isinstance(event, messages.SequenceMessage) and event.id in self._listeners:
                    self._listeners[event.id](event)
        return timeout_s

    def _start(self, answer, index, prefiller, holder, held=False):
        node = self.nodes[index]
        lender = prefiller if holder is None else holder
        sequence_id = next(self._ids)
        tokens = answer.prompt + answer.tokens

        def take_over():
            answer.node = node
            answer.id = sequence_id

        def listen(event):
            match event:
                case messages.Sampled():
                    assert event.position == len(answer.prompt) + len(answer.tokens)
                    answer.tokens.append(event.token)
                    answer.logprobs.append(event.logprobs)
                    answer.is_done = event.last
                case messages.Scored():
                    answer.prompt_logprobs.update(enumerate(event.logprobs, event.position))
                case messages.Cached():
                    answer.cached = event.tokens
                case messages.DeadEnd():
                    answer.dead_end = event.reason
                    answer.is_done = True
                case messages.WantsMedia():
                    answer.give_media(node, event)
                case messages.WantsLoan():
                    purpose = Purpose.PREFILL if holder is None else Purpose.SHARE
                    self._lend(answer, node, event, tokens, self.nodes[lender], purpose)
                case messages.Held() if answer.is_done:
                    node.mailbox.put(messages.Cancel(sequence_id))
                case messages.Held():
                    self.cancel(answer)
                    take_over()
                    node.mailbox.put(messages.Release(sequence_id, (answer.prompt + answer.tokens)[len(tokens) :]))

        self._listeners[sequence_id] = listen
        if not held:
            take_over()
        submit = messages.Submit(
            sequence_id,
            Purpose.GENERATE,
            answer.prompt_of(tokens),
            prompt_len=len(answer.prompt),
            max_len=len(answer.prompt) + answer.max_tokens,
            borrow_min_tokens=None if lender is None else 0,
            held=held,
            **answer.fields,
        )
        node.mailbox.put(submit)

    def _lend(self, answer, borrower, wanted, tokens, lender, purpose):
        assert lender.ready.fingerprint == borrower.ready.fingerprint
        loan_id = next(self._ids)
        key = secrets.token_bytes(16)
        state = defaultdict(int, next_block=wanted.start // lender.ready.fingerprint.block_size)

        def listen(event):
            match event:
                case messages.Lendable():
                    state["announced_all"] = event.last
                    if event.blocks:
                        card = lender.ready.card
                        read = messages.Read(wanted.id, card, key, event.blocks, state["next_block"], reply_to=loan_id)
                        borrower.mailbox.put(read)
                        state["next_block"] += len(event.blocks)
                        state["reads"] += 1
                    if event.recent_blocks:
                        blocks = event.recent_blocks
                        card = lender.ready.card
                        borrower.mailbox.put(messages.Read(wanted.id, card, key, blocks, 0, loan_id, event.end))
                        state["reads"] += 1
                case messages.WantsMedia():
                    answer.give_media(lender, event)
                case messages.ReadDone():
                    assert not event.error
                    state["reads"] -= 1
                case messages.Confirmed():
                    answer.borrowed += max(0, event.end - wanted.start)
                    borrower.mailbox.put(messages.EndBorrow(wanted.id, event.end, event.cached))
                    return
                case messages.Refused():
                    borrower.mailbox.put(messages.EndBorrow(wanted.id, 0))
                    return
            if state["announced_all"] and not state["reads"]:
                lender.mailbox.put(messages.Confirm(loan_id))

        self._listeners[loan_id] = listen
        tokens = tokens[: wanted.end + lender.ready.lookahead]
        loan = messages.Submit(
            loan_id, purpose, answer.prompt_of(tokens), len(tokens), lend_from=wanted.start, loan_key=key
        )
        lender.mailbox.put(loan)
