"""The routes that describe the served model, and the rule for which names mean it."""

import time
from collections.abc import Awaitable, Callable
from typing import Literal, TypedDict

from fastapi import APIRouter

from pdserve.router.api.errors import ApiError
from pdserve.router.api.service.openapi import describe
from pdserve.router.streams.generation import Cluster
from pdserve.router.text.model import ServedModel

ModelSource = Callable[[str], Awaitable[ServedModel]]  # by the name asked for

# FastDeploy's examples send the last two.
_PLACEHOLDER_NAMES = ("", "default", "null")


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    simulated: bool  # some node runs no model


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


async def model_named(name: str, get_model: ModelSource) -> ServedModel:
    model = await get_model(name)
    if name != model.name and name not in _PLACEHOLDER_NAMES:
        message = f"the model {name[:200]!r} is not served here; the served model is {model.name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")
    return model


def model_routes(cluster: Cluster, get_model: ModelSource) -> APIRouter:
    routes = APIRouter()
    created = int(time.time())

    def card(model: ServedModel) -> ModelCard:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "pdserve",
            "root": model.source,  # vLLM's benchmark takes its tokenizer from here.
            "max_model_len": cluster.known_max_model_len(model.key),
            "simulated": cluster.is_simulated(model.key),
        }

    @routes.get("/models", response_model=None, openapi_extra=describe(reply=ModelList))
    async def list_models() -> ModelList:
        """The served model. `max_model_len` is null until a node has joined."""
        return {"object": "list", "data": [card(await get_model(""))]}

    @routes.get("/models/{name:path}", response_model=None, openapi_extra=describe(reply=ModelCard))
    async def retrieve_model(name: str) -> ModelCard:
        """The served model, by its name."""
        return card(await model_named(name, get_model))

    return routes
