"""The commands that start servers."""

from dataclasses import replace
from typing import Annotated

import typer

from pdcluster.errors import UserError
from pdcluster.settings import ClusterSettings, EngineSettings, ModelSettings, NodeSettings, Role, RouterSettings
from pdctl.flags import with_settings
from pdnode.config import NodeConfig


@with_settings()
def up(
    *,
    prefill: Annotated[int, typer.Option(min=0, help="Prefill nodes.")] = 1,
    decode: Annotated[int, typer.Option(min=0, help="Decode nodes.")] = 1,
    mixed: Annotated[int, typer.Option(min=0, help="Nodes that do both phases.")] = 0,
    max_nodes: Annotated[
        int | None, typer.Option(min=1, help="Divide the GPUs among this many nodes, so that `scale` can add more.")
    ] = None,
    models: ModelSettings,
    routing: RouterSettings,
    engine: EngineSettings,
    nodes: NodeSettings,
    cluster: ClusterSettings,
) -> None:
    """Run a router and its nodes on this machine, until interrupted."""
    roles = [Role.PREFILL] * prefill + [Role.DECODE] * decode + [Role.MIXED] * mixed
    _run_locally(roles, NodeConfig(Role.MIXED, models, engine, nodes, cluster), routing, max_nodes)


@with_settings()
def serve(
    *,
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")] = None,
    models: ModelSettings,
    routing: RouterSettings,
    engine: EngineSettings,
    nodes: NodeSettings,
    cluster: ClusterSettings,
) -> None:
    """Run one mixed node behind a router."""
    models = replace(models, model=name or models.model)
    _run_locally([Role.MIXED], NodeConfig(Role.MIXED, models, engine, nodes, cluster), routing)


@with_settings()
def router(
    *,
    statefulset: Annotated[
        str | None, typer.Option(envvar="PDCTL_STATEFULSET", help="The Kubernetes StatefulSet of nodes to scale.")
    ] = None,
    models: ModelSettings,
    routing: RouterSettings,
    cluster: ClusterSettings,
) -> None:
    """Run a router for the nodes in etcd."""
    from pdcluster.process import run_to_exit
    from router.server import run_router

    run_to_exit(run_router(models, routing, cluster, statefulset))


@with_settings(aliases={"node_host": "--host", "node_port": "--port"})
def node(
    *,
    role: Annotated[Role, typer.Option(envvar="PDCTL_ROLE", help="The role to start in.")] = Role.MIXED,
    count: Annotated[int, typer.Option(min=1, envvar="PDCTL_COUNT", help="Run this many, each on its own GPU.")] = 1,
    models: ModelSettings,
    engine: EngineSettings,
    nodes: NodeSettings,
    cluster: ClusterSettings,
) -> None:
    """Run a node, which registers in etcd."""
    from pdcluster.process import run_to_exit
    from pdnode.node import run_node

    config = NodeConfig(role, models, engine, nodes, cluster)
    if count == 1:
        run_to_exit(run_node(config))
    from pdctl.pod import run_pod

    run_to_exit(run_pod(config, count))


@with_settings(without=("served_model_name",))
def warmup(*, models: ModelSettings, engine: EngineSettings) -> None:
    """Compile a model's kernels ahead of time, so that nodes start fast. Give the flags that they will have."""
    from pdcluster.process import run_to_exit
    from pdnode.warmup import warm_up

    run_to_exit(warm_up(models, engine))


def _run_locally(
    roles: list[Role], template: NodeConfig, routing: RouterSettings, max_nodes: int | None = None
) -> None:
    if max_nodes and max_nodes < len(roles):
        raise UserError(f"--max-nodes {max_nodes} is less than the {len(roles)} nodes to start with")
    if not roles:
        raise UserError("--prefill, --decode and --mixed are all 0; a cluster needs a node")
    from pdcluster.process import run_to_exit
    from pdctl.up import run_cluster

    run_to_exit(run_cluster(roles, template, routing, max_nodes))
