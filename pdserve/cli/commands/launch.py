"""The commands that start servers: `up`, `serve`, `router` and `node`, and `warmup`, which prepares for them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated

import typer

from pdserve.cli.flags import with_settings
from pdserve.cli.terminal import warn
from pdserve.common.errors import UserError
from pdserve.common.runtime.gc import importing
from pdserve.common.settings import (
    ClusterSettings,
    EngineSettings,
    ModelSettings,
    NodeSettings,
    Role,
    RouterSettings,
    flag,
)
from pdserve.node.config import NodeConfig


@with_settings()
def up(
    *,
    prefill: Annotated[int, typer.Option(min=0, help="Prefill nodes.")] = 1,
    decode: Annotated[int, typer.Option(min=0, help="Decode nodes.")] = 1,
    mixed: Annotated[int, typer.Option(min=0, help="Nodes that do both phases.")] = 0,
    prefill_tensor_parallel_size: Annotated[
        int | None, typer.Option(min=1, max=64, help="For the prefill nodes.", show_default="--tensor-parallel-size")
    ] = None,
    decode_tensor_parallel_size: Annotated[
        int | None, typer.Option(min=1, max=64, help="For the decode nodes.", show_default="--tensor-parallel-size")
    ] = None,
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
    tp_sizes = {Role.PREFILL: prefill_tensor_parallel_size, Role.DECODE: decode_tensor_parallel_size}
    template = NodeConfig(role=Role.MIXED, model=models, engine=engine, node=nodes, cluster=cluster)
    _run_locally(roles, template, routing, max_nodes, tp_sizes)


@with_settings()
def serve(
    *,
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")] = None,
    config: Annotated[str | None, typer.Option(help="A YAML file of flags. The command line wins.")] = None,
    data_parallel_size: Annotated[int, typer.Option(min=1, help="Run this many nodes.")] = 1,
    splitwise_role: Annotated[
        Role, typer.Option(help="prefill and decode run only nodes, for the routers of --etcd.")
    ] = Role.MIXED,
    models: ModelSettings,
    routing: RouterSettings,
    engine: EngineSettings,
    nodes: NodeSettings,
    cluster: ClusterSettings,
) -> None:
    """Run one mixed node behind a router. It takes the usual flags of vLLM and FastDeploy."""
    # `config` is here only for the help. `ServeCommand` has already turned that file into flags, and has translated
    # the flags of other servers.
    models = replace(models, model=name or models.model)
    template = NodeConfig(role=splitwise_role, model=models, engine=engine, node=nodes, cluster=cluster)
    if splitwise_role is Role.MIXED:
        _run_locally([Role.MIXED] * data_parallel_size, template, routing)
        return
    if not cluster.etcd:
        raise UserError(f"--splitwise-role {splitwise_role} needs --etcd; `pdctl up` runs both roles without it")
    # Nodes use these of the model's settings. Only a router uses the others.
    router_only = replace(models, model=None, revision=None, served_model_name=None, served_model_aliases=None)
    for settings in (routing, router_only):
        for field in fields(settings):
            if getattr(settings, field.name) != field.default:
                warn(f"ignoring {flag(field.name)}: a {splitwise_role} node serves no API; give it to `pdctl router`")
    _run_nodes(template, data_parallel_size)


@with_settings()
def router(
    *,
    statefulset: Annotated[
        str | None,
        typer.Option(envvar="PDCTL_STATEFULSET", help="The Kubernetes StatefulSets of nodes to scale, with commas."),
    ] = None,
    models: ModelSettings,
    routing: RouterSettings,
    cluster: ClusterSettings,
) -> None:
    """Run a router for the nodes in etcd."""
    with importing():
        from pdserve.common.runtime.process import run_to_exit
        from pdserve.router.server import run_router

    run_to_exit(run_router(models, routing, cluster, statefulset))


@with_settings(aliases={"node_host": "--host", "node_port": "--port"})
def node(
    *,
    role: Annotated[Role, typer.Option(envvar="PDCTL_ROLE", help="The role to start in.")] = Role.MIXED,
    count: Annotated[int, typer.Option(min=1, envvar="PDCTL_COUNT", help="Run this many, each on its own GPUs.")] = 1,
    models: ModelSettings,
    engine: EngineSettings,
    nodes: NodeSettings,
    cluster: ClusterSettings,
) -> None:
    """Run a node, which registers in etcd."""
    _run_nodes(NodeConfig(role=role, model=models, engine=engine, node=nodes, cluster=cluster), count)


@with_settings(without=("served_model_name", "served_model_aliases"))
def warmup(*, models: ModelSettings, engine: EngineSettings) -> None:
    """Compile a model's kernels ahead of time, so that nodes start fast. Give the flags that they will have."""
    from pdserve.common.runtime.process import run_to_exit
    from pdserve.node.warmup import warm_up

    run_to_exit(warm_up(models, engine))


def _run_nodes(config: NodeConfig, count: int) -> None:
    from pdserve.common.runtime.process import run_to_exit
    from pdserve.node.node import run_node

    if count == 1:
        run_to_exit(run_node(config))
    else:
        from pdserve.cli.local.pod import run_pod

        run_to_exit(run_pod(config, count))


def _run_locally(
    roles: list[Role],
    template: NodeConfig,
    routing: RouterSettings,
    max_nodes: int | None = None,
    tp_sizes: Mapping[Role, int | None] = {},
) -> None:
    if max_nodes and max_nodes < len(roles):
        raise UserError(f"--max-nodes {max_nodes} is less than the {len(roles)} nodes to start with")
    if not roles:
        raise UserError("--prefill, --decode and --mixed are all 0; a cluster needs a node")
    with importing():
        from pdserve.cli.local.up import run_cluster
        from pdserve.common.runtime.process import run_to_exit
        from pdserve.router.server import check_router_settings

    check_router_settings(template.model, routing, template.cluster)
    run_to_exit(run_cluster(roles, template, routing, max_nodes, tp_sizes))
