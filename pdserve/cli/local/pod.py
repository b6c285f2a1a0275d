"""`pdctl node --count N`: several nodes under one process, as a pod with several GPUs runs them."""

import asyncio
import logging
import socket

from pdserve.cli.local.pool import LocalNodes
from pdserve.common.hub.running_commit import running_commit
from pdserve.common.registry.membership import Membership
from pdserve.common.runtime.process import configure_logging, on_stop_signal
from pdserve.common.runtime.tasks import first_of
from pdserve.common.wire.channels import Credentials
from pdserve.node.config import NodeConfig
from pdserve.node.model_files import with_model_files
from pdserve.node.probes import serve_probes
from pdserve.router.nodes.fleet import Fleet


async def run_pod(template: NodeConfig, count: int) -> None:
    configure_logging(template.cluster.log_level, "pod")
    logging.getLogger("pdserve.router").setLevel(logging.ERROR)  # The nodes log their own changes.
    stop = on_stop_signal()
    cluster = template.cluster
    nodes: LocalNodes | None = None

    async def run() -> None:
        nonlocal nodes
        membership = Membership.connect(cluster)
        token = await membership.first_contact(cluster.cluster_token)
        credentials = Credentials(cluster, token)
        # The pod watches its own nodes as a router would, for their health, metrics and roles.
        fleet = Fleet(membership, credentials, lambda member: member.host == socket.gethostname())
        commit = await running_commit(template.model, membership, credentials)
        config = await asyncio.to_thread(with_model_files, template, count, commit)
        nodes = LocalNodes([template.role] * count, config, fleet)
        await first_of(fleet.run(), nodes.run())

    async def run_until_stopped() -> None:
        try:
            await first_of(run(), stop.wait())
        finally:
            if nodes:
                await nodes.stop(cluster.drain_timeout_s)

    probes = serve_probes(template.node, lambda: nodes.reports() if nodes else [], count)
    await first_of(run_until_stopped(), probes)
