"""The admin API, which pdctl calls. It always needs the admin token, and is internal: pdctl is its public form."""

import contextlib
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Depends

from pdserve.common.counts import parse_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.records import Assignment, NodeState, Wanted
from pdserve.common.registry.store import RegistryError
from pdserve.common.sampling import Sampling
from pdserve.common.settings import Role
from pdserve.common.wording import is_called
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.auth import require_admin
from pdserve.router.nodes.fleet import Fleet
from pdserve.router.nodes.placement import Placement
from pdserve.router.nodes.view import NodeView
from pdserve.router.observability.status import describe_cluster
from pdserve.router.scaling.provisioner import ProvisionError
from pdserve.router.scaling.scaler import Scaler
from pdserve.router.streams.dispatcher import Dispatcher
from pdserve.router.streams.generation import GenerationRequest, Origin

Text = Annotated[str, Body(embed=True)]
PoolName = Annotated[str | None, Body()]
Bound = Annotated[int | None, Body(gt=0, lt=1_000_000)]

_PROBE_VOCABULARY = 100  # Every model has the token ids below this.


def admin_routes(
    fleet: Fleet,
    dispatcher: Dispatcher,
    scaler: Scaler,
    token: str,
    count_worker_streams: Callable[[], Awaitable[Counter[str]]],
) -> APIRouter:
    routes = APIRouter(prefix="/admin", dependencies=[Depends(require_admin(token))])

    async def assign(view: NodeView, change: Callable[[Assignment], Assignment]) -> None:
        if not await fleet.assign(view, change):
            raise ApiError(409, f"{view.member.id} is not in the registry just now; it may have died")

    def describe_records(records: dict[str, Wanted]) -> dict[str, Any]:
        pools = msgspec.to_builtins(records)
        return {"pools": pools, "several": len(scaler.pools()) > 1, "planned": scaler.slo is not None}

    @routes.get("/status")
    async def status() -> dict[str, Any]:
        worker_streams = await count_worker_streams()
        return describe_cluster(fleet.views, dispatcher, scaler, worker_streams)

    @routes.get("/events")
    async def events() -> dict[str, Any]:
        return {"events": msgspec.to_builtins(fleet.events.in_order())}

    @routes.post("/role")
    async def set_role(node: Text, role: Annotated[Role, Body()]) -> dict[str, list[str]]:
        views = _find_nodes(fleet, node)
        with _as_api_errors():
            for view in views:
                await scaler.pin(view, role)
                await assign(view, lambda _: Assignment(role))
        return {"ids": [view.member.id for view in views]}

    @routes.post("/drain")
    async def drain(node: Text) -> dict[str, list[str]]:
        views = _find_nodes(fleet, node)
        with _as_api_errors():
            for view in views:
                await assign(view, lambda old: Assignment(old.role, drained=True))
        return {"ids": [view.member.id for view in views]}

    @routes.post("/scale")
    async def scale(counts: Text, pool: PoolName = None, pin: Annotated[bool, Body()] = False) -> dict[str, Any]:
        with _as_api_errors():
            return describe_records(await scaler.scale(parse_counts([counts]), pool, pin))

    @routes.post("/autoscale")
    async def autoscale(
        on: Annotated[bool, Body()], least: Bound = None, most: Bound = None, pool: PoolName = None
    ) -> dict[str, Any]:
        with _as_api_errors():
            if on:
                return describe_records(await scaler.start_autoscale(min_nodes=least, max_nodes=most, name=pool))
            return describe_records(await scaler.stop_autoscale(pool))

    @routes.get("/scale")
    async def progress() -> dict[str, Any]:
        with _as_api_errors():
            return await scaler.progress()

    @routes.post("/probe")
    async def probe(borrower: Text, lender: Text, tokens: Annotated[int, Body(gt=0)]) -> dict[str, Any]:
        return await _probe_loan(dispatcher, _find_nodes(fleet, borrower)[0], _find_nodes(fleet, lender)[0], tokens)

    return routes


async def _probe_loan(dispatcher: Dispatcher, borrower: NodeView, lender: NodeView, tokens: int) -> dict[str, Any]:
    """Sends a random prompt through the two nodes, so that the path and its rate are those that requests get."""
    for view in (borrower, lender):
        if view.state is not NodeState.READY:
            return {"error": f"{view.member.id} is {view.state}"}
    if differences := borrower.member.fingerprint.differences(lender.member.fingerprint):
        return {"error": f"they never pair: {', '.join(differences)}"}
    # The borrower computes the prompt's last token itself, and needs room for one token of output.
    prompt_len = min(tokens + 1, borrower.member.max_model_len - 1, lender.member.max_model_len - 1)
    request = GenerationRequest(
        prompt=random.choices(range(_PROBE_VOCABULARY), k=prompt_len),
        max_tokens=1,
        sampling=Sampling(),
        origin=Origin(request_id="doctor", model_name=borrower.member.served_model_name, model_key=borrower.model_key),
    )
    with contextlib.closing(dispatcher.start_at(request, Placement(decoder=borrower, prefiller=lender))) as stream:
        await stream.read()
    loan = stream.loan
    if loan is None:
        return {"error": "the request was served without a loan"}
    if loan.detail:
        return {"error": loan.detail}
    return {"path": loan.path, "size_bytes": loan.size_bytes, "duration_s": loan.duration_s}


def _find_nodes(fleet: Fleet, name: str) -> list[NodeView]:
    """Returns the reachable nodes of the pod called `name`, or else the one node whose id starts with `name`."""
    found = [view for view in fleet.views if is_called(name, view.member.id, view.member.pod)]
    if in_pod := [view for view in found if view.member.pod == name and not view.unreachable]:
        return in_pod
    if len(found) == 1:
        return found
    known = ", ".join(sorted(view.name for view in found or fleet.views)) or "none"
    if found:
        raise ApiError(404, f"{name!r} matches several nodes: {known}")
    raise ApiError(404, f"no node {name!r}; there are: {known}")


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ApiError(400, str(error)) from error
    except RegistryError as error:
        raise ApiError(503, f"roles and counts are kept in the registry, which did not answer: {error}") from error
    except ProvisionError as error:
        raise ApiError(503, str(error)) from error
