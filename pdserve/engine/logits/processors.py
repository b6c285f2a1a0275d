"""Keeps a logits processor for each sequence that has rules, and collects their edits for each step."""

from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from pdserve.common.hub.download import ModelFiles
from pdserve.engine import messages
from pdserve.engine.backends.step_output import LogitsEdit, LogitsEdits
from pdserve.engine.logits.grammars import GrammarClient, MaskRequest
from pdserve.engine.logits.matching import AHEAD_S, Match
from pdserve.engine.logits.processor import DeadEndError, LogitsProcessor
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.step import Step

# How long a step waits for its masks while its forward pass runs. A sequence whose mask is later misses the step.
_BASE_WAIT_S = 0.004
_WAIT_PER_MASK_S = 0.0002


@dataclass(slots=True)
class _SequenceState:
    sequence: Sequence
    processor: LogitsProcessor
    request: MaskRequest | None = None  # The latest request to its grammar.
    drafts: list[int] = field(default_factory=list)  # Its drafts in the latest step.

    @property
    def mask_is_current(self) -> bool:
        """Whether the reply to the latest request has come, and is for the tokens that the sequence has now."""
        request = self.request
        if request is None:
            return True
        return request.reply.done() and request.span == self.processor.grammar_span(request.tokens)

    def edits(self) -> list[LogitsEdit | None]:
        """Returns the edits for its samples in the latest step, as far as they are known. Raises `DeadEndError`."""
        tokens = self.sequence.tokens
        match = self.request.reply.result() if self.request else None
        edits = [self.processor.edit(tokens, match)]
        if self.drafts:
            edits += self.processor.edits_ahead(tokens, self.drafts, match, self._matches_after_drafts())
        return edits

    def _matches_after_drafts(self) -> list[Match]:
        """If the sequence missed a step, the request was for that step's drafts, so only a common prefix is of use."""
        if self.request is None:
            return []
        matches = []
        ahead = self.request.reply.result().ahead
        for match, requested_draft, draft in zip(ahead, self.request.drafts, self.drafts, strict=False):
            if requested_draft != draft:
                break
            matches.append(match)
        return matches


class LogitsProcessors:
    def __init__(self, lifecycle: SequenceLifecycle, mailbox: Mailbox, files: ModelFiles, vocab_size: int) -> None:
        self._lifecycle = lifecycle
        self._mailbox = mailbox
        self._vocab_size = vocab_size
        self._grammars = GrammarClient(files, vocab_size)
        self._states: dict[int, _SequenceState] = {}  # By sequence id.

    def open(self, submit: messages.Submit) -> None:
        """Call this as soon as a sequence is submitted, so that its grammar compiles while it gets its KV."""
        if submit.rules:
            state = _SequenceState(self._lifecycle.sequences[submit.id], LogitsProcessor(submit, self._vocab_size))
            self._states[submit.id] = state
            self._request_masks([state])

    def drop_ended(self) -> None:
        if not self._states:
            return
        ended_with_grammar = []
        for sequence_id in self._states.keys() - self._lifecycle.sequences.keys():
            if self._states.pop(sequence_id).request:
                ended_with_grammar.append(sequence_id)
        self._grammars.forget(ended_with_grammar)

    def applies_to(self, step: Step) -> bool:
        """Whether the step samples for a sequence that has a processor."""
        return bool(self._states) and any(item.sampling and item.sequence in self._states for item in step)

    def edits(self, step: Step) -> LogitsEdits:
        """If `applies_to(step)`, the results of all earlier steps must have been applied."""
        if not self._states:
            return {}
        state_by_row = self._find_rows(step)
        requests = self._request_masks(list(state_by_row.values()))
        if requests:
            masks_s = sum(_WAIT_PER_MASK_S + (AHEAD_S if request.drafts else 0) for request in requests)
            wait([request.reply for request in requests], timeout=_BASE_WAIT_S + masks_s)

        edits: LogitsEdits = {}
        for first_row, state in state_by_row.items():
            sequence = state.sequence
            if state.request and not state.mask_is_current:
                self._pause(sequence, until=state.request.reply)
                continue
            try:
                sequence_edits = state.edits()
            except DeadEndError as error:
                self._lifecycle.events.append(messages.DeadEnd(sequence.request.id, str(error)))
                self._lifecycle.end(sequence)
                continue
            edits.update((row, edit) for row, edit in enumerate(sequence_edits, start=first_row) if edit)
            sequence.checkable = len(sequence_edits) - 1
        return edits

    def _find_rows(self, step: Step) -> dict[int, _SequenceState]:
        """Returns the live sequences with a processor, by the row of their first sample, and records their drafts."""
        state_by_row = {}
        row = 0
        for item in step:
            if item.sampling:
                state = self._states.get(item.sequence)
                if state and state.sequence.state is not State.ENDED:
                    state_by_row[row] = state
                    state.drafts = item.tokens[len(item.tokens) - item.drafts :]
                row += 1 + item.drafts
        return state_by_row

    def _request_masks(self, states: list[_SequenceState]) -> list[MaskRequest]:
        """Brings each grammar up to its sequence's tokens, unless it is still at work on an earlier request."""
        requests = []
        for state in states:
            grammar = state.processor.rules.grammar
            if not grammar:
                continue
            if state.request and (not state.request.reply.done() or state.mask_is_current):
                continue
            tokens = state.sequence.tokens
            span = state.processor.grammar_span(tokens)
            # During reasoning the span stops short of the tokens, and the drafts are no concern of the grammar.
            drafts = state.drafts if span.stop == len(tokens) else []
            submit = state.sequence.request
            state.request = MaskRequest(
                sequence=submit.id, source=grammar, tokens=tokens, span=span, drafts=drafts, tenant=submit.tenant
            )
            requests.append(state.request)
        self._grammars.request(requests)
        return requests

    def _pause(self, sequence: Sequence, *, until: Future[Match]) -> None:
        sequence.pause()
        self._mailbox.when_done(until, lambda _: sequence.unpause())
