"""`pdctl up`: a registry and a router in this process, and the nodes as its children."""

import asyncio
import contextlib
import json
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pdserve.cli.local.pool import LocalNodes
from pdserve.common.hub.running_commit import running_commit
from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from pdserve.common.registry.membership import Membership
from pdserve.common.runtime import tracing
from pdserve.common.runtime.process import configure_logging, on_stop_signal
from pdserve.common.runtime.tasks import first_of
from pdserve.common.settings import ClusterSettings, Role, RouterSettings
from pdserve.common.wire.channels import Credentials
from pdserve.node.config import NodeConfig
from pdserve.node.model_files import with_model_files
from pdserve.node.probes import serve_probes
from pdserve.router.config import RouterConfig
from pdserve.router.http.exposure import describe_exposure
from pdserve.router.http.listener import HttpListener
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.server import Router
from pdserve.router.text.model import ServedModel

# Longer than --remote-prefill-min-tokens with any chat template, so that it crosses both nodes.
_QUESTION = "In two or three short sentences, and in words that a child would understand, explain why the sky is blue."


async def run_cluster(
    roles: list[Role],
    template: NodeConfig,
    settings: RouterSettings,
    max_nodes: int | None,
    role_sizes: Mapping[Role, int | None] = {},
) -> None:
    configure_logging(template.cluster.log_level, "router")
    listener = HttpListener(settings)
    stop = on_stop_signal()
    started = asyncio.Event()
    tracing.configure(template.cluster.otlp_traces_endpoint, "pdserve-router", listener.url)

    async def abort_start() -> None:
        await stop.wait()
        if started.is_set():
            await asyncio.Future()  # From here on the router stops by itself, once its streams have ended.

    async with contextlib.AsyncExitStack() as cleanup:

        async def run() -> None:
            cluster = await _with_registry(template.cluster, cleanup)
            membership = Membership.connect(cluster)
            cleanup.push_async_callback(membership.close)
            token = await membership.first_contact(cluster.cluster_token)
            credentials = Credentials(cluster, token)
            fleet = Fleet(membership, credentials)
            commit = await running_commit(template.model, membership, credentials)
            check = partial(ServedModel.load, name="", settings=template.model)
            config = await asyncio.to_thread(
                with_model_files, replace(template, cluster=cluster), len(roles), commit, check
            )
            nodes = LocalNodes(roles, config, fleet, max_nodes, role_sizes)
            cleanup.push_async_callback(nodes.stop, 0)  # The router has finished its streams by then.
            joined = replace(cluster, cluster_token=token)
            routing = RouterConfig(config.model, settings, joined, config.files)
            router = Router(listener, routing, membership, fleet, list(nodes.pools.values()), nodes_expected=len(roles))

            async def welcome() -> None:
                model = await router.front.load_model()
                assert model is not None
                await fleet.wait_until(lambda: router.front.dispatcher.unready_reason() is None)
                example = _curl_line(listener.url, model, settings)
                exposure = describe_exposure(listener.url, settings)
                print(f"\npdserve is ready at {listener.url}. Try:\n\n{example}\n\n{exposure}")
                print("`pdctl ui` gives a link to the live page.\n", flush=True)
                await asyncio.Future()

            started.set()
            probes = serve_probes(config.node, nodes.reports, len(roles))
            await first_of(nodes.run(), router.run(stop, cluster.drain_timeout_s), welcome(), probes)

        await first_of(run(), abort_start())


async def _with_registry(cluster: ClusterSettings, cleanup: contextlib.AsyncExitStack) -> ClusterSettings:
    if cluster.etcd:
        return cluster
    password = secrets.token_urlsafe(32)
    endpoint = await cleanup.enter_async_context(embedded_registry(password))
    cluster = replace(cluster, etcd_ca_file=None, etcd_cert_file=None, etcd_key_file=None)
    cluster = replace(cluster, cluster_token=cluster.cluster_token or secrets.token_urlsafe(32))
    return replace(cluster, etcd=endpoint, etcd_user=EMBEDDED_USER, etcd_password=password)


def _curl_line(url: str, model: ServedModel, settings: RouterSettings) -> str:
    body: dict[str, object] = {"messages": [{"role": "user", "content": _QUESTION}]}
    route = "chat/completions"
    if model.chat_template is None:
        body = {"prompt": _QUESTION}
        route = "completions"
    data = shlex.quote(json.dumps({**body, "max_tokens": 80, "temperature": 0}))
    key = ' -H "Authorization: Bearer $PDCTL_API_KEY"' if settings.api_key or settings.api_keys_file else ""
    return f"  curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json'{key} -d {data}"
