"""Turns the settings, and the memory that a backend has to spare, into the sizes that an engine runs with."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

import psutil

from kvtransfer import PROBE_BLOCKS, HostPool
from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.errors import UserError
from pdserve.common.media import MAX_ITEM_TOKENS
from pdserve.common.settings import EngineSettings
from pdserve.engine.cache.groups import BlockLayout
from pdserve.engine.models.spec import ModelSpec

log = logging.getLogger(__name__)

GIB = 1 << 30
_MIN_PAGES = 2


@dataclass(frozen=True)
class Capacity:
    num_blocks: int  # The blocks for sequences. The pool has kvtransfer's probe blocks after these.
    max_model_len: int
    max_step_tokens: int
    shape: CacheShape = FULL_CACHE

    @property
    def pool_blocks(self) -> int:
        return self.num_blocks + PROBE_BLOCKS


def block_layout(spec: ModelSpec, settings: EngineSettings, *, float_bytes: int = 2) -> BlockLayout:
    """`float_bytes` is the size of the type that the backend computes in."""
    value_bytes = 1 if settings.fp8_kv else float_bytes
    return BlockLayout(spec.cache_groups(), block_size=settings.block_size, value_bytes=value_bytes)


def wanted_model_len(spec: ModelSpec, settings: EngineSettings) -> int:
    if settings.max_model_len and settings.max_model_len > spec.max_positions:
        raise UserError(f"--max-model-len {settings.max_model_len} is above the model's limit, {spec.max_positions}")
    return settings.max_model_len or spec.max_positions


def max_item_tokens(spec: ModelSpec, settings: EngineSettings) -> int:
    """Returns the tokens of the largest media item that a backend must be able to encode."""
    return min(MAX_ITEM_TOKENS, wanted_model_len(spec, settings)) if spec.encoder else 0


def encoder_cache_tokens(spec: ModelSpec, settings: EngineSettings) -> int:
    """Returns how many tokens' embeddings a backend keeps at most. They always have room for the largest item."""
    return max(settings.max_encoder_cache, max_item_tokens(spec, settings)) if spec.encoder else 0


def fit_capacity(
    spec: ModelSpec,
    settings: EngineSettings,
    block_bytes: int,
    spare_bytes: float,
    max_step_tokens: int,
    shape: CacheShape = FULL_CACHE,
) -> Capacity:
    num_blocks = settings.num_gpu_blocks_override or int(spare_bytes // block_bytes) - PROBE_BLOCKS
    min_blocks = shape.max_blocks(_MIN_PAGES * settings.block_size, settings.block_size)
    if num_blocks < min_blocks:
        if settings.num_gpu_blocks_override:
            raise UserError(f"--num-gpu-blocks-override must be at least {min_blocks} for this model")
        min_pool_bytes = (min_blocks + PROBE_BLOCKS) * block_bytes
        lacking_gib = max(0.1, (min_pool_bytes - spare_bytes) / GIB)
        raise UserError(
            f"no memory is left for KV: the model needs {lacking_gib:.1f} GiB more than this node's share. "
            "Raise --gpu-memory-utilization or --tensor-parallel-size, or run fewer nodes on the device"
        )
    wanted = wanted_model_len(spec, settings)
    blocks_for = partial(shape.max_blocks, block_size=settings.block_size)
    longest = bisect_right(range(1, wanted + 1), num_blocks, key=blocks_for)
    if longest < wanted:
        if settings.max_model_len:
            raise UserError(f"--max-model-len {wanted} does not fit the KV pool, which holds {longest} tokens")
        if spec.shard.rank == 0:
            log.warning("sequences are limited to the %d tokens that the KV pool holds, not %d", longest, wanted)
    return Capacity(num_blocks=num_blocks, max_model_len=longest, max_step_tokens=max_step_tokens, shape=shape)


def host_pool(capacity: Capacity, block_bytes: int) -> HostPool:
    """A host pool's pages are committed only as they fill, so without this check one too large would fail late."""
    size_bytes = capacity.pool_blocks * block_bytes
    total_bytes = psutil.virtual_memory().total
    if size_bytes > total_bytes:
        raise UserError(
            f"a KV pool of {capacity.num_blocks:,} blocks takes {size_bytes / GIB:,.1f} GiB, and this machine has "
            f"{total_bytes / GIB:,.1f} GiB of memory; give a smaller --num-gpu-blocks-override"
        )
    return HostPool(capacity.pool_blocks, block_bytes)
