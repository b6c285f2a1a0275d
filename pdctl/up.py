"""`pdctl up`: a registry and a router in this process, and the nodes as its children."""

import asyncio
import contextlib
import json
import logging
import secrets
import shlex
from dataclasses import replace

from pdcluster.process import configure_logging, first_of, on_stop_signal
from pdcluster.registry.embedded import EMBEDDED_USER, embedded_registry
from pdcluster.registry.membership import Membership
from pdcluster.settings import DEFAULT_MODEL, ClusterSettings, Role, RouterSettings
from pdcluster.wire.channels import Credentials
from pdctl.supervisor import Child, assign_devices
from pdnode.config import NodeConfig
from pdnode.node import fetch_model
from router.listener import HttpListener
from router.server import Router
from router.text.model import ServedModel

log = logging.getLogger(__name__)

# Longer than --remote-prefill-min-tokens with any chat template, so that it crosses both nodes.
_QUESTION = "In two or three short sentences, and in words that a child would understand, explain why the sky is blue."


async def run_cluster(roles: list[Role], template: NodeConfig, settings: RouterSettings) -> None:
    configure_logging(template.cluster.log_level, "router")
    listener, stop, started = HttpListener(settings), on_stop_signal(), asyncio.Event()

    async def abort_start() -> None:
        await stop.wait()
        if started.is_set():
            await asyncio.Future()  # From here on the router stops by itself, once its streams have ended.

    async with contextlib.AsyncExitStack() as cleanup:

        async def run() -> None:
            cluster = await _with_registry(template.cluster, cleanup)
            membership = Membership.connect(cluster)
            cleanup.push_async_callback(membership.close)
            credentials = Credentials(cluster, await membership.first_contact(cluster.cluster_token))
            configs = assign_devices(roles, replace(template, cluster=cluster))
            files = await asyncio.to_thread(fetch_model, template)
            name = template.model.served_model_name or template.model.model or DEFAULT_MODEL
            router = Router(listener, settings, membership, credentials, nodes_expected=len(roles))
            configs = [
                replace(config, model_folder=str(files.folder), model_revision=files.revision) for config in configs
            ]
            children = [Child(config, router.fleet) for config in configs]
            cleanup.push_async_callback(_stop_all, children)

            async def welcome() -> None:
                model = await asyncio.to_thread(ServedModel.load, files, name)
                router.use_model(model)
                await router.fleet.wait_until(lambda: router.dispatcher.unready_reason() is None)
                print(
                    f"\npdserve is ready at {listener.url}. Try:\n\n{_curl_line(listener.url, model, settings)}\n",
                    flush=True,
                )
                await asyncio.Future()

            started.set()
            await first_of(router.run(stop, cluster.drain_timeout_s), welcome(), *(child.run() for child in children))

        await first_of(run(), abort_start())


async def _with_registry(cluster: ClusterSettings, cleanup: contextlib.AsyncExitStack) -> ClusterSettings:
    if cluster.etcd:
        return cluster
    password = secrets.token_urlsafe(32)
    endpoint = await cleanup.enter_async_context(embedded_registry(password))
    cluster = replace(cluster, etcd_ca_file=None, etcd_cert_file=None, etcd_key_file=None)
    return replace(cluster, etcd=endpoint, etcd_user=EMBEDDED_USER, etcd_password=password)


async def _stop_all(children: list[Child]) -> None:
    await asyncio.gather(*(child.stop() for child in children))


def _curl_line(url: str, model: ServedModel, settings: RouterSettings) -> str:
    body: dict[str, object] = {"messages": [{"role": "user", "content": _QUESTION}]}
    route = "chat/completions"
    if model.chat_template is None:
        body, route = {"prompt": _QUESTION}, "completions"
    data = shlex.quote(json.dumps({**body, "max_tokens": 80, "temperature": 0}))
    key = ' -H "Authorization: Bearer $PDCTL_API_KEY"' if settings.api_key else ""
    return f"  curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json'{key} -d {data}"
