"""A cluster with one node of each of several tensor-parallel sizes."""

import asyncio
import contextlib
import json
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import psutil

from pdserve.common.registry.embedded import EMBEDDED_USER, embedded_registry
from tests.support.client import post
from tests.support.cluster import Cluster

_PASSWORD = "the tests' password"


@contextlib.contextmanager
def _registry():
    """The one of `pdctl up`, so that a GPU host needs no etcd."""
    started, finished = Future(), Future()

    async def serve():
        async with embedded_registry(_PASSWORD) as endpoint:
            started.set_result(endpoint)
            await asyncio.wrap_future(finished)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, serve())
        try:
            yield SimpleNamespace(endpoint=started.result(30))
        finally:
            finished.set_result(None)


@contextlib.contextmanager
def serving(folder, model, flags_by_size, timeout_s=120):
    """Yields the router, whose `sized` has the nodes by size. No loan may fail meanwhile."""
    shared = ["--cluster-token=shared", f"--etcd-user={EMBEDDED_USER}", f"--etcd-password={_PASSWORD}"]
    with _registry() as registry, Cluster(folder, registry, model, shared) as cluster:
        try:
            nodes = {
                size: cluster.node("mixed", f"--tensor-parallel-size={size}", *flags)
                for size, flags in flags_by_size.items()
            }
            for node in nodes.values():
                node.expect("serving as", timeout_s)
            router = cluster.serve(*nodes.values())
            router.sized = nodes
            yield router
        finally:
            print(*(process.log[-3000:] for process in cluster.processes), sep="\n")
        assert not any("a loan from" in node.log for node in nodes.values())


def use_only(router, **sizes):
    """Gives each role to the node of that size, and drains the others. Returns the ids in the order given."""
    roles = {size: role for role, size in sizes.items()}
    for size, node in router.sized.items():
        if size in roles:
            router.set_role(node.id, roles[size])
        elif node.popen.poll() is None:
            router.drain(node.id)
    for size in roles:
        router.wait_for_state(router.sized[size].id)
    return [router.sized[size].id for size in roles]


def scored(router, prompt, **fields):
    """The logprobs of the prompt's tokens after its first, and of a greedy answer's; and that answer."""
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 1}
    with contextlib.closing(post(router.url, body | {"ignore_eos": True, "return_token_ids": True} | fields)) as call:
        (choice,) = json.load(call.getresponse())["choices"]
    return choice["logprobs"]["token_logprobs"][1:], choice["token_ids"][-12:]


def ranks_of(node):
    return sorted(psutil.Process(node.popen.pid).children(), key=lambda process: (process.create_time(), process.pid))
