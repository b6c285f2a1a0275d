"""Runs one case for one card, in a process of its own."""

import traceback
from dataclasses import dataclass

import torch
from triton.runtime.cache import triton_key

from scripts.kernel_check.cards import CARDS, Launch, pretend
from scripts.kernel_check.cases import CASES

# Each of these takes seconds at its first use. Done here, they are done once, before the workers are forked.
triton_key()
torch.empty(1, device="meta").add(1)


@dataclass(frozen=True)
class Result:
    launches: set[Launch]
    failure: str | None = None


def run_case(capability: str, case: str) -> Result:
    with pretend(CARDS[capability]) as launches:
        try:
            CASES[case]()
        except Exception:
            return Result(launches, failure=traceback.format_exc())
    return Result(launches)
