"""Answers with rules and logprobs, and their judge. They are of the model in rules.py, whose tokens are bytes."""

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
from tests.support.rules import all_logits, edited, guide_for


class ScoredAnswer(Answer):
    """Has the logprobs of the prompt and of the answer, each as that of the token and those of the likeliest."""

    def __init__(self, url, prompt, max_tokens, kind, seed=0):
        self.scores, self.rules = [], kind[1]
        self.stops = () if kind[0].get("ignore_eos", not self.rules.grammar) else (EOS,)
        fields = kind[0] | {"min_p": 0.01, "logprobs": 2, "echo": True, "return_tokens_as_token_ids": True}
        super().__init__(url, prompt, max_tokens, Sampling(1.0, seed=seed, min_p=0.01), **fields)

    def _take(self, chunk):
        super()._take(chunk)
        if logprobs := chunk.get("choices", [{}])[0].get("logprobs"):
            self.scores += zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)


class Judge:
    """One undisturbed backend, with every rule built anew at every position."""

    def __init__(self, model, where):
        self._backend, self._matchers = open_backend(model, where), Matchers(ModelFiles(model, ""), VOCAB)
        self._tolerance = 1e-3 if where == CPU else 0.3

    def check(self, answer):
        prompt, tokens = answer.prompt, answer.prompt + answer.result()
        assert len(answer.scores) == len(tokens) and answer.scores[0] == (None, None)
        for position, row in enumerate(all_logits(self._backend, tokens)[:-1], 1):
            (logprob, top), expected = answer.scores[position], logprobs_of(row, tokens[position], 2)
            actual = [logprob, *sorted(top.values(), reverse=True)[:2]]
            assert actual == pytest.approx([expected.logprob, *expected.top_logprobs], abs=self._tolerance), position
            if position >= len(prompt):
                self._check_draw(answer, tokens[: position + 1], row)

    def _check_draw(self, answer, tokens, row):
        *before, token = tokens
        logits = edited(row, guide_for(answer.rules, answer.prompt, answer.stops), before, self._matchers)
        # Rounding can put a token on either side of min-p's edge.
        margin = np.exp(self._tolerance)
        sure, possible = (
            scores(logits, replace(answer.sampling, min_p=answer.sampling.min_p * factor), len(before))
            for factor in (margin, 1 / margin)
        )
        assert sure.max() - possible[token] <= self._tolerance, len(before)
