"""The engine process: loads the model, assembles the engine, and runs it until its front ends."""

import gc
import logging
import os
import signal
import traceback
from pathlib import Path

import msgspec

from kvtransfer import Agent, SwapSpace, TransferError
from pdcluster.errors import UserError
from pdcluster.hub import ModelFiles
from pdcluster.process import configure_logging, read_parent_config
from pdcluster.registry.records import Fingerprint
from pdengine import messages as m
from pdengine.backends.base import load_backend
from pdengine.backends.capacity import GIB
from pdengine.engine import Engine
from pdengine.mailbox import Mailbox
from pdengine.model.config import read_config
from pdengine.policy.cache import Cache
from pdengine.policy.lifecycle import Lifecycle
from pdengine.policy.scheduler import Scheduler
from pdengine.transfers import Transfers
from pdengine.vitals import Vitals

log = logging.getLogger("pdengine")


def assemble(launch: m.Launch, mailbox: Mailbox) -> tuple[Engine, m.Ready]:
    settings, files = launch.settings, ModelFiles(Path(launch.model_folder), "")
    config = read_config(files.read_json("config.json"))
    backend = load_backend(files, config, settings)
    pool, capacity = backend.pool, backend.capacity

    wanted = settings.cache_transfer_protocol
    protocols = [name.strip() for name in wanted.split(",")] if wanted else None
    try:
        agent = Agent(
            pool, token=launch.token, host=launch.host, advertise_host=launch.advertise_host, protocols=protocols
        )
    except TransferError as error:
        raise UserError(f"this node could not move KV: {error}") from error
    num_slots = int(settings.swap_space * GIB // pool.block_bytes) if settings.enable_prefix_caching else 0
    try:
        swap_space = SwapSpace(pool, num_slots) if num_slots else None
    except (MemoryError, ValueError) as error:
        raise UserError(f"this host has no room for --swap-space {settings.swap_space:g} GiB") from error

    cache = Cache(capacity.num_blocks, num_slots, enabled=settings.enable_prefix_caching)
    lifecycle = Lifecycle(cache, settings.block_size, settings.max_num_seqs)
    scheduler = Scheduler(lifecycle, capacity.max_step_tokens, settings.max_num_seqs)
    transfers = Transfers(lifecycle, mailbox, pool, agent, swap_space)
    if settings.poison_freed_blocks:
        cache.pool.on_free = transfers.poison
    engine = Engine(backend, scheduler, transfers, mailbox, Vitals(launch.vitals_fd), config.attention_share)
    engine.calibrate()

    log.info(
        "%s on %s in %s%s; the KV pool holds %s tokens in %.2f GB",
        *(backend.name, ", ".join(f"GPU {gpu}" for gpu in backend.gpus) or "the CPU", backend.dtype),
        ", with random weights" if settings.load_format == "dummy" else "",
        *(f"{capacity.num_blocks * settings.block_size:,}", capacity.num_blocks * pool.block_bytes / 1e9),
    )
    ready = m.Ready(
        backend.name,
        backend.gpus,
        Fingerprint(backend.weights, config.digest(), backend.dtype, settings.block_size),
        config.vocab_size,
        capacity.max_model_len,
        capacity.num_blocks,
        pool.block_bytes,
        agent.card,
    )
    return engine, ready


def main() -> None:
    launch = msgspec.json.decode(read_parent_config(), type=m.Launch)
    configure_logging(launch.log_level, launch.name)
    mailbox = Mailbox(launch.socket)
    try:
        engine, ready = assemble(launch, mailbox)
        # A service manager may signal every process of a node, and the front needs its engine in order to drain.
        # This comes after loading, because Paddle installs handlers of its own.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # A full collection over the libraries' objects would pause every stream.
        mailbox.send([ready])
        engine.run()
    except UserError as error:
        mailbox.send([m.Failed(str(error))])
    except Exception:
        traceback.print_exc()
    mailbox.close()
    os._exit(1)  # Worker threads may be stuck on a broken device, and a normal exit would wait for them.


if __name__ == "__main__":
    main()
