"""Records what transformers' logits processors give. Run it with `make reference`."""

from pathlib import Path

import numpy as np
import torch
import transformers

from tests.reference.processed import BAD_WORDS, BIAS, PROMPT_LEN, STOPS, TOKENS, make_logits

# In the order that vLLM applies them. Those that count only the answer are given only the answer.
PROCESSORS = {
    "bias": [transformers.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in BIAS])],
    "repetition": [transformers.RepetitionPenaltyLogitsProcessor(1.3)],
    "min_tokens": [transformers.MinNewTokensLengthLogitsProcessor(PROMPT_LEN, 5, list(STOPS))],
    "bad_words": [
        lambda ids, row: transformers.NoBadWordsLogitsProcessor(list(map(list, BAD_WORDS)))(answer_of(ids), row)
    ],
    "min_p": [transformers.TemperatureLogitsWarper(1.7), transformers.MinPLogitsWarper(0.1)],
}
PROCESSORS["all"] = [each for chain in PROCESSORS.values() for each in chain]
PROCESSORS["all"] += [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.8)]
PROCESSORS["log_softmax"] = [lambda _, row: row.log_softmax(-1)]


def answer_of(ids):
    """Puts a token that is in no word before the answer, as transformers skips a word longer than its input."""
    return torch.cat([torch.tensor([[-1]]), ids[:, PROMPT_LEN:]], 1)


def process(chain, length, logits):
    row = torch.tensor(logits)[None]
    for processor in chain:
        row = processor(torch.tensor([TOKENS[:length]]), row)
    return row[0].numpy()


if __name__ == "__main__":
    rows = list(enumerate(make_logits(), PROMPT_LEN))
    arrays = {name: np.array([process(chain, *row) for row in rows]) for name, chain in PROCESSORS.items()}
    np.savez_compressed(Path(__file__).parent / "processed.npz", **arrays)
