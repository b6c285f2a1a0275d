"""Answers that have rules and logprobs, and a judge of them. They come from the byte model of `rules.py`."""

from dataclasses import replace

import numpy as np
import pytest

from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import Sampling
from pdserve.engine.backends.sampling import scores
from pdserve.engine.backends.step_output import logprobs_of
from pdserve.engine.logits.matcher import Matchers
from tests.reference.checkpoints import EOS, VOCAB
from tests.support.backends import CPU, open_backend
from tests.support.client import Answer
from tests.support.oracle import all_logits
from tests.support.rules import edited, processor_for


class ScoredAnswer(Answer):
    """For each token of the prompt and the answer, `scores` has its logprob and those of the likeliest tokens."""

    def __init__(self, url, prompt, max_tokens, kind, seed=0):
        rule_fields, self.rules = kind
        self.scores = []
        self.stops = () if rule_fields.get("ignore_eos", not self.rules.grammar) else (EOS,)
        fields = rule_fields | {"min_p": 0.01, "logprobs": 2, "echo": True, "return_tokens_as_token_ids": True}
        super().__init__(url, prompt, max_tokens, Sampling(1.0, seed=seed, min_p=0.01), **fields)

    def _take(self, chunk):
        super()._take(chunk)
        if logprobs := chunk.get("choices", [{}])[0].get("logprobs"):
            self.scores += zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)


class Judge:
    """Uses one undisturbed backend, and builds every rule anew at every position."""

    def __init__(self, model, where):
        self._backend = open_backend(model, where)
        self._matchers = Matchers(ModelFiles(model, ""), VOCAB)
        self._tolerance = 1e-3 if where == CPU else 0.3

    def check(self, answer):
        prompt = answer.prompt
        tokens = answer.prompt + answer.result()
        assert len(answer.scores) == len(tokens)
        assert answer.scores[0] == (None, None)
        for position, row in enumerate(all_logits(self._backend, tokens)[:-1], 1):
            (logprob, top) = answer.scores[position]
            expected = logprobs_of(row, tokens[position], 2)
            actual = [logprob, *sorted(top.values(), reverse=True)[:2]]
            assert actual == pytest.approx([expected.logprob, *expected.top_logprobs], abs=self._tolerance), position
            if position >= len(prompt):
                self._check_draw(answer, tokens[: position + 1], row)

    def _check_draw(self, answer, tokens, row):
        *before, token = tokens
        logits = edited(row, processor_for(answer.rules, answer.prompt, answer.stops), before, self._matchers)
        # Rounding can put a token on either side of min-p's edge.
        margin = np.exp(self._tolerance)
        position = len(before)
        strict = scores(logits, replace(answer.sampling, min_p=answer.sampling.min_p * margin), position)
        lenient = scores(logits, replace(answer.sampling, min_p=answer.sampling.min_p / margin), position)
        assert strict.max() - lenient[token] <= self._tolerance, position
