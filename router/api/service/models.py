"""The routes that describe the served model."""

import time
from typing import Literal, TypedDict

from fastapi import APIRouter

from pdserve.router.api.answering.answer import ModelSource, find_served_model
from pdserve.router.api.service.openapi import describe
from pdserve.router.streams.generation import Cluster
from pdserve.router.text.model import ServedModel


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    simulated: bool  # At least one node has the sim backend, which runs no model.


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def model_routes(cluster: Cluster, get_model: ModelSource) -> APIRouter:
    routes = APIRouter()
    created = int(time.time())

    def card(model: ServedModel, name: str) -> ModelCard:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "pdserve",
            "root": model.source,  # vLLM's benchmark takes its tokenizer from here.
            "max_model_len": cluster.known_max_model_len(model.key),
            "simulated": cluster.is_simulated(model.key),
        }

    @routes.get("/models", response_model=None, openapi_extra=describe(reply=ModelList))
    async def list_models() -> ModelList:
        """The served model, once for each of its names. `max_model_len` is null until a node has joined."""
        model = await get_model("")
        return {"object": "list", "data": [card(model, name) for name in (model.name, *model.aliases)]}

    @routes.get("/models/{name:path}", response_model=None, openapi_extra=describe(reply=ModelCard))
    async def retrieve_model(name: str) -> ModelCard:
        """The served model, by any of its names."""
        model = await find_served_model(name, get_model)
        return card(model, name if name in model.aliases else model.name)

    return routes
