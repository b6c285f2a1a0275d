"""Clients that stream without a break, and the check of every answer that they got."""

import random
import threading
from functools import cached_property

from tokenizers import Tokenizer

from tests.reference.checkpoints import EOS
from tests.support.client import Answer, wait_until
from tests.support.oracle import Oracle
from tests.support.simulated import SimOracle

_CLIENTS = 4
_PATIENCE_S = 240


class Model:
    def __init__(self, folder, backend):
        self.folder = folder
        self._backend = backend
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    @cached_property
    def _oracle(self):
        return SimOracle(self.folder) if self._backend == "sim" else Oracle(self.folder)

    def wrote(self, prompt, tokens, text):
        """Whether these weights chose every token, and this tokenizer read the prompt and wrote the text."""
        spelled = text.split() == self.tokenizer.decode([token for token in tokens if token != EOS]).split()
        return spelled and self._oracle.agrees(self.tokenizer.encode(prompt).ids, tokens)


class _TextAnswer(Answer):
    text = ""

    def _take(self, chunk):
        super()._take(chunk)
        self.text += "".join(choice["text"] for choice in chunk.get("choices", []))


class Traffic:
    """Leaving the block checks that each stream came whole from one of `models`, and that each of them answered."""

    def __init__(self, url, models):
        self._url, self._models = url, models
        self._answers, self._failures = [], []
        self._stopping = threading.Event()
        self._choosing = threading.Lock()
        self._clients = [threading.Thread(target=self._ask, args=(seed,), daemon=True) for seed in range(_CLIENTS)]

    def __enter__(self):
        for client in self._clients:
            client.start()
        wait_until(lambda: self._failures or any(answer.tokens for answer in self._answers), _PATIENCE_S, "a token")
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        if failure:
            print(f"streams that had failed by then: {self._failures}")
            return
        for client in self._clients:
            client.join()
        assert not self._failures, f"streams failed: {self._failures}"
        silent = set(self._models)
        for answer in self._answers:
            authors = [model for model in self._models if model.wrote(answer.prompt, answer.tokens, answer.text)]
            assert authors, f"no model answers {answer.prompt!r} with {answer.tokens}, spelled {answer.text!r}"
            silent -= set(authors)
        assert not silent, "a model answered no stream"
        print(f"{len(self._answers)} streams, none failed or wrong")

    def move_to(self, url):
        """Returns once no stream is left at the old address."""
        with self._choosing:
            self._url, earlier = url, list(self._answers)
        for answer in earlier:
            answer.result()

    def _ask(self, seed):
        draw = random.Random(seed)
        while not self._stopping.is_set():
            # Long enough, and new enough, to go to a prefill node.
            prompt = " ".join(f"t{draw.randrange(256)}" for _ in range(draw.randrange(40, 100)))
            try:
                with self._choosing:
                    answer = _TextAnswer(self._url, prompt, draw.randrange(15, 60))
                    self._answers.append(answer)
                answer.result()
            except (OSError, AssertionError) as error:
                self._failures.append(error)
                return
