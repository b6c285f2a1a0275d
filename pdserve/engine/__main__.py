"""An engine process: loads its shard of the model, and runs the engine or follows it until its front ends."""

import errno
import gc
import logging
import os
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

from kvtransfer import Agent, SwapSpace, TransferError
from pdserve.common.errors import UserError
from pdserve.common.registry.records import Fingerprint
from pdserve.common.runtime.process import configure_logging, read_parent_config
from pdserve.common.settings import EngineSettings
from pdserve.engine import messages as m
from pdserve.engine.backends.base import Backend, load_backend
from pdserve.engine.backends.capacity import GIB
from pdserve.engine.cache.prefix_cache import PrefixCache
from pdserve.engine.cache.protocols import allowed_protocols
from pdserve.engine.cache.transfers import Transfers
from pdserve.engine.distributed.blocks import Blocks, RankBlocks
from pdserve.engine.distributed.commands import Channel
from pdserve.engine.distributed.follower import Follower
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.distributed.leader import Followers, LeadingBackend, LeadingBlocks
from pdserve.engine.distributed.rank_info import RankInfo
from pdserve.engine.engine import Engine
from pdserve.engine.logits.processors import LogitsProcessors
from pdserve.engine.mailbox import Mailbox
from pdserve.engine.models.config import ModelSpec, read_config
from pdserve.engine.models.predictor_choice import choose_predictor
from pdserve.engine.scheduler.drafting import DraftingScheduler
from pdserve.engine.scheduler.lifecycle import SequenceLifecycle
from pdserve.engine.scheduler.scheduler import Scheduler
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.vitals import Vitals

log = logging.getLogger("pdserve.engine")


def open_blocks(launch: m.Launch, config: ModelSpec, backend: Backend) -> RankBlocks:
    settings = launch.settings
    pool = backend.pool
    shard = config.shard
    # A simulated block is a few bytes, with no heads in it.
    heads = range(1) if backend.name == "sim" else range(config.total_kv_heads)[shard.part(config.total_kv_heads)]
    try:
        agent = Agent(
            pool,
            token=launch.token,
            host=launch.host,
            advertise_host=launch.advertise_host,
            protocols=allowed_protocols(settings),
            heads=len(heads),
        )
    except TransferError as error:
        raise UserError(f"this node could not move KV: {error}") from error
    num_slots = count_slots(settings, pool.block_bytes * shard.size)
    try:
        swap_space = SwapSpace(pool, num_slots) if num_slots else None
    except (MemoryError, ValueError) as error:
        raise UserError(f"this host has no room for --swap-space {settings.swap_space:g} GiB") from error
    return RankBlocks(pool, agent, swap_space, heads, shard.rank)


def count_slots(settings: EngineSettings, node_block_bytes: int) -> int:
    return int(settings.swap_space * GIB // node_block_bytes) if settings.enable_prefix_caching else 0


def assemble(
    launch: m.Launch, config: ModelSpec, backend: Backend, blocks: Blocks, mailbox: Mailbox
) -> tuple[Engine, m.Ready]:
    settings = launch.settings
    capacity = backend.capacity
    size = config.shard.size
    block_bytes = backend.pool.block_bytes * size
    cache = PrefixCache(capacity.num_blocks, count_slots(settings, block_bytes), enabled=settings.enable_prefix_caching)
    speculation = read_speculation(settings.speculative_config)
    lookahead = int(speculation is not None and speculation.in_model)
    lifecycle = SequenceLifecycle(cache, settings.block_size, settings.max_num_seqs, lookahead)
    limits = capacity.max_step_tokens, settings.max_num_seqs
    scheduler = DraftingScheduler(lifecycle, *limits, speculation) if speculation else Scheduler(lifecycle, *limits)
    transfers = Transfers(lifecycle, mailbox, blocks)
    if settings.poison_freed_blocks:
        cache.pool.on_free = blocks.poison
    guides = LogitsProcessors(lifecycle, mailbox, launch.files, config.vocab_size)
    engine = Engine(backend, scheduler, transfers, guides, mailbox, Vitals(launch.vitals_fd), config.attention_share)
    engine.calibrate(speculation)

    log.info(
        "%s on %s in %s%s%s; the KV pool holds %s tokens in %.2f GB%s",
        backend.name,
        ", ".join(f"GPU {gpu}" for gpu in backend.gpus) or "the CPU",
        backend.dtype,
        f", as {size} ranks" if size > 1 else "",
        ", with random weights" if settings.load_format == "dummy" else "",
        f"{capacity.num_blocks * settings.block_size:,}",
        capacity.num_blocks * block_bytes / 1e9,
        ", as FP8" if settings.fp8_kv else "",
    )
    # The scales of FP8 KV are tensors of the checkpoint, so the weights' hash covers them.
    kv_dtype = f"fp8_e4m3 from {backend.dtype}" if settings.fp8_kv else backend.dtype
    fingerprint = Fingerprint(
        weights=backend.weights.decoder,
        config=config.digest(),
        kv_dtype=kv_dtype,
        block_size=settings.block_size,
        predictor=backend.weights.predictor,
    )
    ready = m.Ready(
        backend.name,
        backend.gpus,
        fingerprint,
        config.vocab_size,
        capacity.max_model_len,
        capacity.num_blocks,
        block_bytes,
        blocks.card,
        lookahead,
    )
    return engine, ready


def start(launch: m.Launch, seat: RankInfo) -> Callable[[], NoReturn]:
    """Returns this rank's loop."""
    if seat.rdma_device:
        os.environ["UCX_NET_DEVICES"] = seat.rdma_device
    files = launch.files
    config = read_config(files.read_json("config.json")).sharded(shard_of(launch.settings, seat.rank))
    config = choose_predictor(config, launch.settings)
    backend = load_backend(files, config, launch.settings, HostGroup(seat))
    own = open_blocks(launch, config, backend)
    lines = [Channel(fd) for fd in seat.lines]
    if seat.rank:
        settle_in()
        return Follower(backend, own, lines[0], Vitals(launch.vitals_fd, seat.rank)).run

    blocks: Blocks = own
    if lines:
        followers = Followers(lines)
        backend = LeadingBackend(backend, followers)
        blocks = LeadingBlocks(own, followers)
    mailbox = Mailbox(launch.socket)
    engine, ready = assemble(launch, config, backend, blocks, mailbox)
    settle_in()
    mailbox.send([ready])
    return engine.run


def run(launch: m.Launch, seat: RankInfo) -> NoReturn:
    try:
        loop = start(launch, seat)
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise UserError(
            "the engine ran out of memory while starting; try a smaller model, --quantization, or a smaller pool with "
            "--num-gpu-blocks-override"
        ) from error
    loop()


def settle_in() -> None:
    # A service manager may signal every process of a node, and the front needs its engine in order to drain.
    # This comes after loading, because Paddle installs handlers of its own.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # A full collection over the libraries' objects would pause every stream.


def main() -> None:
    launch, seat = read_parent_config(tuple[m.Launch, RankInfo])
    configure_logging(launch.log_level, f"{launch.name} rank {seat.rank}" if seat.rank else launch.name)
    try:
        run(launch, seat)
    except UserError as error:
        mailbox = Mailbox(launch.socket)
        mailbox.send([m.Failed(str(error))])
        mailbox.close()
    except Exception:
        traceback.print_exc()
    os._exit(1)  # Worker threads may be stuck on a broken device, and a normal exit would wait for them.


if __name__ == "__main__":
    main()
