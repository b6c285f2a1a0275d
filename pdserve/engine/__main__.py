"""An engine process: loads one rank's shard of the model, and runs the engine or follows it until its node ends."""

import errno
import gc
import os
import signal
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from pdserve.common.errors import UserError
from pdserve.common.runtime.process import configure_logging, read_parent_config
from pdserve.engine import messages
from pdserve.engine.assembly import build_engine, open_blocks
from pdserve.engine.backends.base import load_backend
from pdserve.engine.distributed.blocks import Blocks
from pdserve.engine.distributed.commands import Channel
from pdserve.engine.distributed.follower import Follower
from pdserve.engine.distributed.host_group import HostGroup
from pdserve.engine.distributed.layout import shard_of
from pdserve.engine.distributed.leader import Followers, LeadingBackend, LeadingBlocks
from pdserve.engine.distributed.rank_info import RankInfo
from pdserve.engine.engine import Engine
from pdserve.engine.mailbox import SocketMailbox
from pdserve.engine.models.config import read_config
from pdserve.engine.models.proposer_choice import choose_proposer
from pdserve.engine.vitals import Vitals


def start(launch: messages.Launch, rank_info: RankInfo) -> Callable[[], NoReturn]:
    """Loads this rank's shard, and returns the rank's loop."""
    if rank_info.rdma_device:
        os.environ["UCX_NET_DEVICES"] = rank_info.rdma_device
    files = launch.files
    settings = launch.settings
    spec = read_config(files.read_json("config.json")).sharded(shard_of(settings, rank_info.rank))
    spec = choose_proposer(spec, settings)
    backend = load_backend(files, spec, settings, HostGroup(rank_info))
    own_blocks = open_blocks(
        settings, spec, backend, token=launch.token, host=launch.host, advertise_host=launch.advertise_host
    )
    vitals = Vitals(launch.vitals_fd, rank_info.rank)
    channels = [Channel(endpoint) for endpoint in rank_info.endpoints]
    if rank_info.rank:
        _prepare_to_serve()
        return Follower(backend, own_blocks, channels[0], vitals).run

    blocks: Blocks = own_blocks
    if channels:
        followers = Followers(channels)
        backend = LeadingBackend(backend, followers)
        blocks = LeadingBlocks(own_blocks, followers)
    mailbox = SocketMailbox(launch.socket)
    engine, ready = build_engine(files, settings, spec, backend=backend, blocks=blocks, mailbox=mailbox, vitals=vitals)
    _prepare_to_serve()
    mailbox.send([ready])
    return partial(_tick_forever, engine)


def run(launch: messages.Launch, rank_info: RankInfo) -> NoReturn:
    try:
        loop = start(launch, rank_info)
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise UserError(
            "the engine ran out of memory while starting; try a smaller model, --quantization, or a smaller pool with "
            "--num-gpu-blocks-override"
        ) from error
    loop()


def _tick_forever(engine: Engine) -> NoReturn:
    timeout_s = 0.0
    while True:
        timeout_s = engine.tick(timeout_s)


def _prepare_to_serve() -> None:
    # A service manager may signal every process of a node, and the node needs its engine in order to drain.
    # This comes after loading, because Paddle installs handlers of its own.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # A full collection over the libraries' objects would pause every stream.


def main() -> None:
    launch, rank_info = read_parent_config(tuple[messages.Launch, RankInfo])
    configure_logging(launch.log_level, f"{launch.name} rank {rank_info.rank}" if rank_info.rank else launch.name)
    try:
        run(launch, rank_info)
    except UserError as error:
        mailbox = SocketMailbox(launch.socket)
        mailbox.send([messages.Failed(str(error))])
        mailbox.close()
    except Exception:
        traceback.print_exc()
    os._exit(1)  # Worker threads may be stuck on a broken device, and a normal exit would wait for them.


if __name__ == "__main__":
    main()
