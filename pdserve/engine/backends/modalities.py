"""Finds the rows of a step that take a model's vision experts."""

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.layers.ops import Modalities, ModalityRows, RowOps
from pdserve.engine.step import Step, sampled_rows


def find_modalities(step: Step, vision_token_ids: frozenset[int], ops: RowOps) -> Modalities:
    """Generated tokens are text whatever their ids, as they are in transformers. So decodes keep their graphs."""
    is_vision = _mark_vision_rows(step, vision_token_ids) if vision_token_ids else None
    if is_vision is None:
        return {}
    return {
        len(marks): ModalityRows(
            ops,
            text=None if marks.all() else ops.upload(np.flatnonzero(~marks)),
            vision=ops.upload(np.flatnonzero(marks)),
        )
        for marks in (is_vision, is_vision[sampled_rows(step)])
        if marks.any()
    }


def _mark_vision_rows(step: Step, token_ids: frozenset[int]) -> NDArray[np.bool_] | None:
    """Returns None if the step has only text."""
    rows: list[int] = []
    first_row = 0
    for item in step:
        prompt_tokens = item.tokens if item.prompt_len is None else item.tokens[: max(0, item.prompt_len - item.start)]
        if not token_ids.isdisjoint(prompt_tokens):
            rows += (row for row, token in enumerate(prompt_tokens, first_row) if token in token_ids)
        first_row += len(item.tokens)
    if not rows:
        return None
    is_vision = np.zeros(first_row, np.bool_)
    is_vision[rows] = True
    return is_vision
