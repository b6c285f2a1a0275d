"""The admin API, which pdctl calls. It always needs the admin token. Internal: pdctl is its public form."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends

from pdcluster.registry.membership import Membership
from pdcluster.registry.records import Assignment, NodeState
from pdcluster.registry.store import RegistryError
from pdcluster.sampling import Sampling
from pdcluster.settings import Role
from router.api.auth import require_bearer
from router.api.errors import ApiError
from router.dispatcher import Dispatcher
from router.fleet import Fleet
from router.generation import GenerationRequest
from router.placement import Placement
from router.status import describe_cluster
from router.text.model import ServedModel
from router.view import NodeView

_ECHO_S = 2.0


def admin_routes(
    fleet: Fleet,
    dispatcher: Dispatcher,
    membership: Membership,
    model: Callable[[], Awaitable[ServedModel]],
    token: str,
) -> APIRouter:
    routes = APIRouter(prefix="/admin", dependencies=[Depends(require_bearer(token))])

    def find(name: str) -> NodeView:
        found = [
            view
            for view in fleet.views
            if name and view.member.id.removeprefix("node-").startswith(name.removeprefix("node-"))
        ]
        if len(found) == 1:
            return found[0]
        known = ", ".join(sorted(view.member.id for view in found or fleet.views)) or "none"
        raise ApiError(
            404, f"{name!r} matches several nodes: {known}" if found else f"no node {name!r}; the nodes are: {known}"
        )

    async def assign(view: NodeView, assignment: Assignment) -> dict[str, str]:
        try:
            registered = await membership.assign(view.member.id, assignment)
        except RegistryError as error:
            raise ApiError(503, f"roles are kept in the registry, and it did not take the change: {error}") from error
        if not registered:
            raise ApiError(409, f"{view.member.id} is not in the registry just now; it may have died")
        # The change comes back through our own watch, and the next request should be placed under it.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(fleet.wait_until(lambda: view.assignment == assignment), _ECHO_S)
        return {"id": view.member.id}

    @routes.get("/status")
    async def status() -> dict[str, Any]:
        return describe_cluster(fleet.views, dispatcher)

    @routes.post("/role")
    async def set_role(node: Annotated[str, Body()], role: Annotated[Role, Body()]) -> dict[str, str]:
        return await assign(find(node), Assignment(role))

    @routes.post("/drain")
    async def drain(node: Annotated[str, Body(embed=True)]) -> dict[str, str]:
        view = find(node)
        return await assign(view, Assignment(view.assignment.role, drained=True))

    @routes.post("/probe")
    async def probe(
        borrower: Annotated[str, Body()], lender: Annotated[str, Body()], tokens: Annotated[int, Body(gt=0)]
    ) -> dict[str, Any]:
        """Sends a random prompt through the pair, so that the path and its rate are those that requests get."""
        vocab_size = (await model()).vocab_size
        pair = find(borrower), find(lender)
        if unready := [view for view in pair if view.state is not NodeState.READY]:
            return {"error": f"{unready[0].member.id} is {unready[0].state}"}
        if differences := pair[0].member.fingerprint.differences(pair[1].member.fingerprint):
            return {"error": f"they never pair: {', '.join(differences)}"}
        length = min(tokens + 1, *(view.member.max_model_len - 1 for view in pair))
        prompt = random.choices(range(vocab_size), k=length)
        with contextlib.closing(
            dispatcher.start_at(GenerationRequest(prompt, 1, Sampling()), Placement(*pair))
        ) as stream:
            await stream.read()
        if (loan := stream.loan) is None or loan.detail:
            return {"error": loan.detail if loan else "the request was served without a loan"}
        return {"path": loan.path, "size_bytes": loan.size_bytes, "duration_s": loan.duration_s}

    return routes
