"""Puts an engine together around a loaded backend."""

import logging

from kvtransfer import Agent, SwapSpace, TransferError
from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.registry.records import Fingerprint
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages
from pdserve.engine.backends.base import Backend
from pdserve.engine.backends.capacity import GIB, encoder_cache_tokens, max_item_tokens
from pdserve.engine.cache.manager import CacheManager
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.cache.transfers import Transfers
from pdserve.engine.cache.transport_flag import allowed_protocols
from pdserve.engine.distributed.blocks import Blocks, RankBlocks
from pdserve.engine.engine import Engine
from pdserve.engine.logits.processors import LogitsProcessors
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.scheduler.drafting import DraftingScheduler
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.media import MediaScheduler
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.speculation.base import Speculation
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.timing import StepTimer
from pdserve.engine.vitals import Vitals

log = logging.getLogger(__name__)

# With windows or states, how many tokens a pool holds depends on the sequences' length. The log assumes this one.
_EXAMPLE_TOKENS = 4096


def open_blocks(
    settings: EngineSettings, spec: ModelSpec, backend: Backend, *, token: str, host: str, advertise_host: str
) -> RankBlocks:
    """Makes this rank's pool reachable for other nodes, and gives it its host tier."""
    pool = backend.pool
    # A simulated block is a few bytes, with no heads in it.
    heads = range(1) if backend.name == "sim" else spec.cache_groups()[0].cache.shards
    try:
        agent = Agent(
            pool,
            token=token,
            host=host,
            advertise_host=advertise_host,
            protocols=allowed_protocols(settings),
            heads=len(heads),
        )
    except TransferError as error:
        raise UserError(f"this node could not move KV: {error}") from error
    num_slots = _count_host_slots(settings, pool.block_bytes * spec.shard.size)
    try:
        swap_space = SwapSpace(pool, num_slots) if num_slots else None
    except (MemoryError, ValueError) as error:
        raise UserError(f"this host has no room for --swap-space {settings.swap_space:g} GiB") from error
    return RankBlocks(pool, agent, swap_space, heads, spec.shard.rank)


def build_engine(
    files: ModelFiles,
    settings: EngineSettings,
    spec: ModelSpec,
    *,
    backend: Backend,
    blocks: Blocks,
    mailbox: Mailbox,
    vitals: Vitals,
) -> tuple[Engine, messages.Ready]:
    """Returns a warmed-up engine, and the description of it that its client needs."""
    speculation = read_speculation(settings.speculative_config)
    block_bytes = backend.pool.block_bytes * spec.shard.size
    prefix_cache = PrefixCache(
        backend.capacity.num_blocks, _count_host_slots(settings, block_bytes), enabled=settings.enable_prefix_caching
    )
    if settings.poison_freed_blocks:
        prefix_cache.pool.on_free = blocks.poison
    cache = CacheManager(
        prefix_cache,
        settings.block_size,
        shape=backend.capacity.shape,
        lookahead=1 if speculation and speculation.in_model else 0,
    )
    scheduler = _make_scheduler(cache, backend.capacity.max_step_tokens, settings.max_num_seqs, speculation)
    if spec.encoder:
        scheduler.media = MediaScheduler(
            scheduler.lifecycle,
            spec.encoder,
            cache_tokens=encoder_cache_tokens(spec, settings),
            max_step_tokens=backend.capacity.max_step_tokens,
            # The ranks share the work on a token of text, but each of them runs the whole encoder.
            multiplies_per_token=spec.multiplies_per_token // spec.shard.size,
        )
    timer = StepTimer(backend, settings.block_size)
    timer.warm_up(speculation)
    scheduler.step_time = timer.calibrate(settings.max_num_seqs, spec.attention_share)
    engine = Engine(
        backend=backend,
        scheduler=scheduler,
        transfers=Transfers(scheduler.lifecycle, mailbox, blocks),
        processors=LogitsProcessors(scheduler.lifecycle, mailbox, files, spec.vocab_size),
        timer=timer,
        mailbox=mailbox,
        vitals=vitals,
    )
    ready = messages.Ready(
        backend=backend.name,
        gpus=backend.gpus,
        fingerprint=_fingerprint(settings, spec, backend),
        vocab_size=spec.vocab_size,
        max_model_len=backend.capacity.max_model_len,
        kv_blocks=backend.capacity.num_blocks,
        kv_block_bytes=block_bytes,
        card=blocks.card,
        lookahead=cache.lookahead,
        cache_shape=cache.shape,
        max_item_tokens=max_item_tokens(spec, settings),
    )
    _log_summary(settings, ready, backend.dtype)
    return engine, ready


def _count_host_slots(settings: EngineSettings, node_block_bytes: int) -> int:
    return int(settings.swap_space * GIB // node_block_bytes) if settings.enable_prefix_caching else 0


def _make_scheduler(
    cache: CacheManager, max_step_tokens: int, max_num_seqs: int, speculation: Speculation | None
) -> Scheduler:
    lifecycle = SequenceLifecycle(cache, max_num_seqs)
    if speculation:
        return DraftingScheduler(lifecycle, max_step_tokens, max_num_seqs, speculation)
    return Scheduler(lifecycle, max_step_tokens, max_num_seqs)


def _fingerprint(settings: EngineSettings, spec: ModelSpec, backend: Backend) -> Fingerprint:
    return Fingerprint(
        weights=backend.weights.decoder,
        config=spec.digest(),
        # The scales of FP8 KV are tensors of the checkpoint, so the weights' hash covers them.
        kv_dtype=f"fp8_e4m3 from {backend.dtype}" if settings.fp8_kv else backend.dtype,
        block_size=settings.block_size,
        predictor=backend.weights.predictor,
    )


def _log_summary(settings: EngineSettings, ready: messages.Ready, dtype: str) -> None:
    devices = ", ".join(f"GPU {gpu}" for gpu in ready.gpus) or "the CPU"
    model = f"{ready.backend} on {devices} in {dtype}"
    if settings.tensor_parallel_size > 1:
        model += f", as {settings.tensor_parallel_size} ranks"
    if settings.load_format == "dummy":
        model += ", with random weights"
    pool_gb = ready.kv_blocks * ready.kv_block_bytes / 1e9
    if ready.cache_shape.resumes_anywhere:
        pool = f"{ready.kv_blocks * settings.block_size:,} tokens in {pool_gb:.2f} GB"
    else:
        example_mb = ready.cache_shape.blocks_held(_EXAMPLE_TOKENS, settings.block_size) * ready.kv_block_bytes / 1e6
        pool = f"{pool_gb:.2f} GB, of which a sequence of {_EXAMPLE_TOKENS:,} tokens takes {example_mb:,.0f} MB"
    if settings.fp8_kv:
        pool += ", as FP8"
    log.info("%s; the KV pool holds %s", model, pool)
