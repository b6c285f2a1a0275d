"""What the kernels of grouped attention read and write, for decodes and for chunks alike."""

from collections.abc import Callable
from dataclasses import dataclass

from pdserve.engine.layers.ops import Tensor


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    keys: Tensor  # A view of the pool, as [block, kv_head, token, dim].
    values: Tensor
    block_tables: Tensor  # For each page of each sequence, the block that has this layer's KV.
    scales: tuple[float, float] | None  # If these are set, the views are uint8 and hold E4M3.
    qk_norms: tuple[Tensor | None, Tensor | None]
    sinks: Tensor | None  # [head]


@dataclass(frozen=True, slots=True)
class AttentionBuffers:
    """Each of these is [row, head, dim]. One layer after another uses them."""

    queries: Tensor
    gates: Tensor | None
    outputs: Tensor


# It attends for the chunks of the step that it was planned for.
ChunkRunner = Callable[[AttentionLayer], None]
