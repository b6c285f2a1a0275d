"""Runs a node: starts its engine, serves, and stops."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import socket
import time

import psutil

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.common.hub.running_commit import running_commit
from pdserve.common.registry.membership import Membership
from pdserve.common.registry.records import Member
from pdserve.common.runtime import tracing
from pdserve.common.runtime.process import configure_logging, on_stop_signal
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import DEFAULT_MODEL, NodeSettings
from pdserve.common.wire import node_pb2 as pb
from pdserve.common.wire import node_pb2_grpc
from pdserve.common.wire.channels import Credentials, join_address
from pdserve.engine import messages
from pdserve.engine.client import EngineClient
from pdserve.engine.distributed.layout import gpu_indices
from pdserve.node.config import NodeConfig
from pdserve.node.lifecycle import NodeLifecycle
from pdserve.node.probes import serve_probes
from pdserve.node.service import NodeService

log = logging.getLogger(__name__)


async def run_node(config: NodeConfig) -> None:
    node = _Node(config)
    configure_logging(config.cluster.log_level, node.id)
    stop = on_stop_signal()
    tracing.configure(config.cluster.otlp_traces_endpoint, "pdserve-node", node.id)

    async def live() -> None:
        async with node.cleanup:
            await first_of(node.start(), stop.wait())
            if not stop.is_set():
                await node.serve(stop)

    await first_of(live(), serve_probes(config.node, node.reports, expected=1))


class _Node:
    def __init__(self, config: NodeConfig) -> None:
        self.id = f"node-{secrets.token_hex(4)}"
        self.cleanup = contextlib.AsyncExitStack()
        self._config = config
        self._lifecycle: NodeLifecycle | None = None

    def reports(self) -> list[tuple[Member, pb.Report]]:
        return [(self._lifecycle.member, self._lifecycle.describe())] if self._lifecycle else []

    async def start(self) -> None:
        config = self._config
        began = time.monotonic()
        membership = Membership.connect(config.cluster)
        self.cleanup.push_async_callback(membership.close)
        credentials = Credentials(config.cluster, await membership.first_contact(config.cluster.cluster_token))
        self._server, port = credentials.listen(config.node.node_host, config.node.node_port)
        host = _advertised_host(config.node)
        files = config.files or await _find_files(config, membership, credentials)

        rdma_devices = _rdma_devices(config)
        engine = EngineClient()
        self.cleanup.push_async_callback(engine.close)
        starting = engine.start(
            self.id,
            config.cluster.log_level,
            files,
            config.engine,
            token=credentials.token,
            host=config.node.node_host,
            advertise_host=host,
            rdma_devices=rdma_devices,
        )
        tokenizer, _ = await asyncio.gather(asyncio.to_thread(files.tokenizer_hash), starting)
        if config.weights and engine.ready.fingerprint.weights != config.weights:
            raise UserError(
                f"the weights in {files.folder} have changed since the first node loaded them; put them back, "
                "or restart the `pdctl` command that runs this node to serve the new ones"
            )

        member = self._describe(join_address(host, port), files, tokenizer, engine.ready)
        lifecycle = NodeLifecycle(member, config.role, membership, credentials, engine)
        service = NodeService(member, credentials, engine, lifecycle.borrower, lifecycle.reporter)
        node_pb2_grpc.add_NodeServicer_to_server(service, self._server)  # type: ignore[no-untyped-call]
        await self._server.start()
        if config.engine.cache_transfer_protocol:
            await lifecycle.paths.check()
        self._lifecycle = lifecycle
        gc.freeze()
        log.info("serving as %s at %s, after %.1f s", config.role, member.address, time.monotonic() - began)

    async def serve(self, stop: asyncio.Event) -> None:
        lifecycle = self._lifecycle
        assert lifecycle is not None

        async def until_done() -> None:
            try:
                drain = lifecycle.drain_on(stop, self._config.cluster.drain_timeout_s)
                await first_of(drain, lifecycle.watch_for_death(), lifecycle.watch_for_hang())
            finally:
                await self._server.stop(None)  # This comes before leaving the registry, which may be slow.

        async def recheck_paths() -> None:
            if self._config.engine.cache_transfer_protocol:
                await lifecycle.paths.recheck()
            await asyncio.Future()  # Returning would stop the node.

        await first_of(until_done(), lifecycle.stay_registered(), lifecycle.follow_assignment(), recheck_paths())

    def _describe(self, address: str, files: ModelFiles, tokenizer: str, ready: messages.Ready) -> Member:
        model = self._config.model.model or DEFAULT_MODEL
        return Member(
            id=self.id,
            address=address,
            host=socket.gethostname(),
            pod=os.environ.get("POD_NAME") or None,
            pid=os.getpid(),
            backend=ready.backend,
            gpus=ready.gpus,
            model=model if files.revision else str(files.folder),
            served_model_name=self._config.model.served_model_name or model,
            served_model_aliases=tuple(self._config.model.served_model_aliases or ()),
            revision=files.revision,
            tokenizer=tokenizer,
            fingerprint=ready.fingerprint,
            max_model_len=ready.max_model_len,
            kv_blocks=ready.kv_blocks,
            kv_block_bytes=ready.kv_block_bytes,
            cache_shape=ready.cache_shape,
            has_encoder=ready.max_item_tokens > 0,
            tensor_parallel_size=self._config.engine.tensor_parallel_size,
            requested_revision=self._config.model.revision or "",
            config_file=files.config_hash(),
            prompt_files=files.prompt_files_hash(),
            started_at=time.time(),
        )


async def _find_files(config: NodeConfig, membership: Membership, credentials: Credentials) -> ModelFiles:
    commit = await running_commit(config.model, membership, credentials)
    return await asyncio.to_thread(_fetch_files, config, commit)


def _fetch_files(config: NodeConfig, commit: str | None) -> ModelFiles:
    # This module imports NumPy, which a node that is given its files never needs.
    from pdserve.node.model_files import with_model_files

    files = with_model_files(config, commit=commit).files
    assert files is not None
    return files


def _rdma_devices(config: NodeConfig) -> list[str]:
    """Returns the RDMA device that goes with each rank's GPU. If no GPU is named, ranks take them in turn."""
    if not config.node.rdma_devices:
        return []
    names = [name if ":" in name else f"{name}:1" for name in map(str.strip, config.node.rdma_devices.split(","))]
    size = config.engine.tensor_parallel_size
    gpus = gpu_indices(config.engine) if config.engine.device else None
    indices = gpus or range(config.index * size, (config.index + 1) * size)
    return [names[index % len(names)] for index in indices]


def _advertised_host(settings: NodeSettings) -> str:
    if name := settings.advertise_interface:
        interfaces = psutil.net_if_addrs()
        for found in interfaces.get(name, []):
            if found.family == socket.AF_INET:
                return found.address
        raise UserError(f"--advertise-interface {name} has no IPv4 address; the interfaces are {', '.join(interfaces)}")
    if settings.advertise_host or settings.node_host not in ("0.0.0.0", "::"):
        return settings.advertise_host or settings.node_host
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if not address.startswith("127."):
            return address
    raise UserError("this host's name does not resolve to an address that others can reach; give --advertise-host")
