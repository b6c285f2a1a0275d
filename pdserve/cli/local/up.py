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

# With any chat template this is longer than --remote-prefill-min-tokens, so the example uses both kinds of node.
_QUESTION = "In two or three short sentences, and in words that a child would understand, explain why the sky is blue."


async def run_cluster(
    roles: list[Role],
    template: NodeConfig,
    settings: RouterSettings,
    max_nodes: int | None,
    tp_sizes: Mapping[Role, int | None] = {},
) -> None:
    configure_logging(template.cluster.log_level, "router")
    listener = HttpListener(settings)
    stop = on_stop_signal()
    started = asyncio.Event()
    tracing.configure(template.cluster.otlp_traces_endpoint, "pdserve-router", listener.url)

    async def stop_during_start() -> None:
        """Returns if a stop signal comes before the router runs, which cancels the start."""
        await stop.wait()
        if started.is_set():
            await asyncio.Future()  # The running router handles the signal, and first lets its streams end.

    async with contextlib.AsyncExitStack() as cleanup:

        async def run() -> None:
            cluster = await _start_registry_if_needed(template.cluster, cleanup)
            membership = Membership.connect(cluster)
            cleanup.push_async_callback(membership.close)
            token = await membership.first_contact(cluster.cluster_token)
            credentials = Credentials(cluster, token)
            fleet = Fleet(membership, credentials)
            commit = await running_commit(template.model, membership, credentials)
            check_files = partial(ServedModel.load, name="", settings=template.model)
            config = replace(template, cluster=cluster)
            config = await asyncio.to_thread(with_model_files, config, len(roles), commit, check_files)
            nodes = LocalNodes(roles, config, fleet, max_nodes, tp_sizes)
            # The nodes need no time to drain, because the router has finished its streams by then.
            cleanup.push_async_callback(nodes.stop, drain_timeout_s=0)
            cluster_with_token = replace(cluster, cluster_token=token)
            router_config = RouterConfig(
                model=config.model, routing=settings, cluster=cluster_with_token, files=config.files
            )
            pools = list(nodes.pools.values())
            router = Router(listener, router_config, membership, fleet, pools, nodes_expected=len(roles))

            async def announce_when_ready() -> None:
                model = await router.api_server.load_model()
                assert model is not None
                await fleet.wait_until(lambda: router.api_server.dispatcher.unready_reason() is None)
                example = _curl_line(listener.url, model, settings)
                exposure = describe_exposure(listener.url, settings)
                print(f"\npdserve is ready at {listener.url}. Try:\n\n{example}\n\n{exposure}")
                print("`pdctl ui` gives a link to the live page.\n", flush=True)
                await asyncio.Future()  # Returning would stop the cluster.

            started.set()
            probes = serve_probes(config.node, nodes.reports, len(roles))
            await first_of(nodes.run(), router.run(stop, cluster.drain_timeout_s), announce_when_ready(), probes)

        await first_of(run(), stop_during_start())


async def _start_registry_if_needed(cluster: ClusterSettings, cleanup: contextlib.AsyncExitStack) -> ClusterSettings:
    """Starts an embedded registry unless --etcd is given, and returns the settings with which to reach the registry."""
    if cluster.etcd:
        return cluster
    password = secrets.token_urlsafe(32)
    endpoint = await cleanup.enter_async_context(embedded_registry(password))
    return replace(
        cluster,
        etcd=endpoint,
        etcd_user=EMBEDDED_USER,
        etcd_password=password,
        etcd_ca_file=None,
        etcd_cert_file=None,
        etcd_key_file=None,
        cluster_token=cluster.cluster_token or secrets.token_urlsafe(32),
    )


def _curl_line(url: str, model: ServedModel, settings: RouterSettings) -> str:
    body: dict[str, object]
    if model.chat_template is None:
        endpoint = f"{url}/v1/completions"
        body = {"prompt": _QUESTION}
    else:
        endpoint = f"{url}/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": _QUESTION}]}
    body |= {"max_tokens": 80, "temperature": 0}
    headers = "-H 'Content-Type: application/json'"
    if settings.api_key or settings.api_keys_file:
        headers += ' -H "Authorization: Bearer $PDCTL_API_KEY"'
    return f"  curl {shlex.quote(endpoint)} {headers} -d {shlex.quote(json.dumps(body))}"
