"""The engine's side of rules: a guide for each sequence that has any, and the edits for each step."""

from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import takewhile

from pdserve.common.hub.download import ModelFiles
from pdserve.engine import messages as m
from pdserve.engine.backends.step_output import LogitsEdit, LogitsEdits
from pdserve.engine.logits.grammars import Grammars, Question
from pdserve.engine.logits.matching import AHEAD_S, Match
from pdserve.engine.logits.processor import DeadEndError, LogitsProcessor
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.sequence import Sequence, State
from pdserve.engine.step import Step

# How long a step waits for its masks, while its forward pass runs. A sequence whose mask is later misses the step.
_PATIENCE_S = 0.004
_PATIENCE_PER_MASK_S = 0.0002


@dataclass(slots=True)
class _Guided:
    sequence: Sequence
    guide: LogitsProcessor
    question: Question | None = None  # the latest to its grammar
    drafts: list[int] = field(default_factory=list)  # in the latest step

    @property
    def has_its_match(self) -> bool:
        question = self.question
        return not question or (question.answer.done() and question.span == self.guide.grammar_span(question.tokens))

    def edits(self) -> list[LogitsEdit | None]:
        """For its samples in the latest step, as far as they are known. Raises `DeadEndError`."""
        tokens = self.sequence.tokens
        question = self.question
        match = question.answer.result() if question else None
        edits = [self.guide.edit(tokens, match)]
        if self.drafts:
            # After a step that it missed, the question was about that step's drafts.
            asked = zip(match.ahead, question.drafts, self.drafts, strict=False) if question and match else ()
            ahead = [each for each, _, _ in takewhile(lambda entry: entry[1] == entry[2], asked)]
            edits += self.guide.edits_ahead(tokens, self.drafts, match, ahead)
        return edits


class LogitsProcessors:
    def __init__(self, lifecycle: SequenceLifecycle, mailbox: Mailbox, files: ModelFiles, vocab_size: int) -> None:
        self._lifecycle = lifecycle
        self._mailbox = mailbox
        self._vocab_size = vocab_size
        self._grammars = Grammars(files, vocab_size)
        self._guided: dict[int, _Guided] = {}

    def open(self, order: m.Submit) -> None:
        """Follows a submission, so that a grammar compiles while the sequence gets its KV."""
        if order.rules:
            guided = self._guided[order.id] = _Guided(
                self._lifecycle.sequences[order.id], LogitsProcessor(order, self._vocab_size)
            )
            self._ask([guided])

    def drop_ended(self) -> None:
        if self._guided and (ended := self._guided.keys() - self._lifecycle.sequences.keys()):
            self._grammars.forget([number for number in ended if self._guided.pop(number).question])

    def concern(self, step: Step) -> bool:
        return bool(self._guided) and any(item.sampling and item.sequence in self._guided for item in step)

    def edits(self, step: Step) -> LogitsEdits:
        """If guides `concern` the step, every step before it must have settled."""
        if not self._guided:
            return {}
        rows = dict[int, _Guided]()
        row = 0
        for item in step:
            if item.sampling:
                if (guided := self._guided.get(item.sequence)) and guided.sequence.state is not State.ENDED:
                    rows[row] = guided
                    guided.drafts = item.tokens[len(item.tokens) - item.drafts :]
                row += 1 + item.drafts
        if questions := self._ask(list(rows.values())):
            patience_s = sum(_PATIENCE_PER_MASK_S + (AHEAD_S if each.drafts else 0) for each in questions)
            wait([question.answer for question in questions], _PATIENCE_S + patience_s)
        edits: LogitsEdits = {}
        for row, guided in rows.items():
            sequence = guided.sequence
            question = guided.question
            if question and not guided.has_its_match:
                self._pause(sequence, question.answer)
                continue
            try:
                known = guided.edits()
                edits |= {number: edit for number, edit in enumerate(known, row) if edit}
                sequence.checkable = len(known) - 1
            except DeadEndError as error:
                self._lifecycle.events.append(m.DeadEnd(sequence.order.id, str(error)))
                self._lifecycle.end(sequence)
        return edits

    def _ask(self, all_guided: list[_Guided]) -> list[Question]:
        """Brings each grammar up to its sequence's tokens, unless it is still at work on earlier ones."""
        questions = []
        for guided in all_guided:
            source = guided.guide.rules.grammar
            tokens = guided.sequence.tokens
            last = guided.question
            if source and (not last or (last.answer.done() and not guided.has_its_match)):
                span = guided.guide.grammar_span(tokens)
                drafts = guided.drafts if span.stop == len(tokens) else []  # Reasoning is not the grammar's concern.
                order = guided.sequence.order
                guided.question = Question(order.id, source, tokens, span, drafts, order.tenant)
                questions.append(guided.question)
        self._grammars.ask(questions)
        return questions

    def _pause(self, sequence: Sequence, until: Future[Match]) -> None:
        sequence.pause()
        self._mailbox.when_done(until, lambda _: sequence.unpause())
