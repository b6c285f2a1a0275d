"""`pdctl node --count N`: several nodes under one process, as a pod with several GPUs runs them."""

import asyncio
import logging
import socket

from pdcluster.process import configure_logging, first_of, on_stop_signal
from pdcluster.registry.membership import Membership
from pdcluster.running_commit import running_commit
from pdcluster.wire.channels import Credentials
from pdctl.local_pool import LocalNodes
from pdnode.config import NodeConfig
from pdnode.model_files import with_model_files
from pdnode.probes import serve_probes
from router.fleet import Fleet


async def run_pod(template: NodeConfig, count: int) -> None:
    configure_logging(template.cluster.log_level, "pod")
    logging.getLogger("router").setLevel(logging.ERROR)  # The nodes log their own changes.
    stop, cluster = on_stop_signal(), template.cluster
    nodes: LocalNodes | None = None

    async def run() -> None:
        nonlocal nodes
        membership = Membership.connect(cluster)
        credentials = Credentials(cluster, await membership.first_contact(cluster.cluster_token))
        # It watches its nodes as a router would, for their health, metrics and roles.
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

    await first_of(run_until_stopped(), serve_probes(template.node, lambda: nodes.reports() if nodes else [], count))
