"""The routes that describe the served model, and the rule for which names mean it."""

import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter

from router.api.errors import ApiError
from router.generation import Cluster
from router.text.model import ServedModel

ModelSource = Callable[[str], Awaitable[ServedModel]]  # by the name asked for

# FastDeploy's examples send the last two.
_PLACEHOLDER_NAMES = ("", "default", "null")


def check_model_name(name: str, model: ServedModel) -> None:
    if name != model.name and name not in _PLACEHOLDER_NAMES:
        message = f"the model {name[:200]!r} is not served here; the served model is {model.name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")


def model_routes(cluster: Cluster, get_model: ModelSource) -> APIRouter:
    routes = APIRouter()
    created = int(time.time())

    def describe(model: ServedModel) -> dict[str, object]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "pdserve",
            "max_model_len": cluster.known_max_model_len(model.key),
        }

    @routes.get("/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [describe(await get_model(""))]}

    @routes.get("/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, object]:
        model = await get_model(name)
        check_model_name(name, model)
        return describe(model)

    return routes
