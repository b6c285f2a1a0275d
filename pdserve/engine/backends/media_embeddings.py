"""Encodes a step's media items, and keeps their embeddings for as long as the scheduler says."""

import numpy as np
from numpy.typing import NDArray

from pdserve.common.media import Pixels
from pdserve.engine.models.encoder import CHANNELS
from pdserve.engine.models.vision import Encoder, EncoderOps, MediaRows
from pdserve.engine.step import MediaUse, Step


class MediaEmbeddings:
    """The memory is taken once, with a slot for each token, so items come and go without fragmenting it."""

    def __init__(self, encoder: Encoder, ops: EncoderOps, *, num_slots: int, hidden_size: int) -> None:
        self._encoder = encoder
        self._ops = ops
        self._outputs = [ops.empty(num_slots, hidden_size) for _ in range(1 + len(encoder.spec.taps))]
        self._free_slots = np.arange(num_slots)
        self._slots_by_key: dict[bytes, NDArray[np.int64]] = {}

    def prepare(self, step: Step) -> MediaRows | None:
        """Drops and encodes what the step says. Returns None if it has no tokens of media."""
        rows = []
        slots = []
        first_row = 0
        for item in step:
            for use in item.media:
                self._update(use)
                start = max(item.start, use.span.start)
                end = min(item.end, use.span.end)
                rows.append(np.arange(start, end) - item.start + first_row)
                slots.append(self._slots_by_key[use.key][start - use.span.start : end - use.span.start])
            first_row += len(item.tokens)
        if not rows:
            return None
        upload = self._ops.upload
        return MediaRows(
            self._ops, rows=upload(np.concatenate(rows)), outputs=self._outputs, slots=upload(np.concatenate(slots))
        )

    def rehearse(self, num_tokens: int) -> None:
        """Runs the kernels, and takes the memory, that an item of this size does. Call it while nothing is kept."""
        spec = self._encoder.spec
        height, width = spec.size_of(rows=1, columns=num_tokens)
        frames = spec.frames_per_item
        pixels = Pixels(frames, height, width, bytes(frames * height * width * CHANNELS))
        for output, embeddings in self._encoder.abridged().encode(self._ops, pixels):
            slots = self._ops.upload(self._free_slots[: embeddings.shape[0]])
            self._ops.put_rows(self._outputs[output], slots, embeddings[: slots.shape[0]])

    def _update(self, use: MediaUse) -> None:
        for key in use.evicted:
            self._drop(key)
        if use.pixels is None:
            return
        self._drop(use.key)
        slots, self._free_slots = np.split(self._free_slots, [use.span.num_tokens])
        assert len(slots) == use.span.num_tokens, "the scheduler keeps more embeddings than --max-encoder-cache"
        # A view would keep the whole list of free slots alive.
        self._slots_by_key[use.key] = slots.copy()
        device_slots = self._ops.upload(slots)
        for output, embeddings in self._encoder.encode(self._ops, use.pixels):
            self._ops.put_rows(self._outputs[output], device_slots, embeddings)

    def _drop(self, key: bytes) -> None:
        if key in self._slots_by_key:
            self._free_slots = np.concatenate([self._slots_by_key.pop(key), self._free_slots])
