"""The OpenAPI document, made from the types that requests are checked against and replies are built of."""

from functools import cache
from importlib.metadata import version

import msgspec
from fastapi import APIRouter, FastAPI, Response
from fastapi.openapi.utils import get_openapi

from pdserve.router.api.errors import ErrorReply
from pdserve.router.api.service.docs_page import render_page
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.threads import FairThreads

_MARK = "x-described"
_REFERENCE = "#/components/schemas/{name}"
# FastAPI copies a route's extras as JSON, so a route names its types by their place in here.
_described: list[tuple[object, object, object, bool]] = []


def describe(request: object = None, reply: object = None, event: object = None, *, needs_key: bool = True) -> Json:
    """A route's `openapi_extra`, which puts it in the document. `event` is the type of a streamed reply's events."""
    entry = (request, reply, event, needs_key)
    if entry not in _described:
        _described.append(entry)
    return {_MARK: _described.index(entry)}


def docs_routes(app: FastAPI) -> APIRouter:
    routes = APIRouter()
    # Anyone may ask for these, and making them takes long.
    document = cache(lambda: _document(app))
    as_json = cache(lambda: msgspec.json.encode(document()))
    as_page = cache(lambda: render_page(document()).encode())
    making = FairThreads("docs", threads=1, per_tenant=1)

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return Response(await making.run(as_json), media_type="application/json")

    @routes.get("/docs")
    async def docs() -> Response:
        return Response(await making.run(as_page), media_type="text/html")

    return routes


def _document(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=version("pdserve"), routes=app.routes)
    paths = {
        path: described
        for path, methods in document["paths"].items()
        if (described := {method: operation for method, operation in methods.items() if _MARK in operation})
    }
    marked = [(each, _described[each.pop(_MARK)]) for methods in paths.values() for each in methods.values()]
    types = [ErrorReply, *(kind for _, entry in marked for kind in entry[:3] if kind is not None)]
    found, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, found, strict=True))
    for operation, (request, reply, event, needs_key) in marked:
        content = {"application/json": {"schema": schemas.get(reply, {})}}
        if event is not None:
            data = {"type": "string", "description": "JSON, or `[DONE]`", "x-json": schemas[event]}
            content["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": data}}}
        error = {"description": "A failure", "content": {"application/json": {"schema": schemas[ErrorReply]}}}
        operation["responses"] = {"200": {"description": "The answer", "content": content}, "default": error}
        if request is not None:
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schemas[request]}}}
            _allow_nulls(components[schemas[request]["$ref"].rpartition("/")[2]])
        if needs_key:
            operation["security"] = [{"key": []}, {}]
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the router was given keys."}
    return {**document, "paths": paths, "components": {"schemas": components, "securitySchemes": {"key": key}}}


def _allow_nulls(request: Json) -> None:
    """A null field of a request counts as absent."""
    for name, field in request["properties"].items():
        if name not in request.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
            outer = {key: field.pop(key) for key in ("default", "description") if key in field}
            request["properties"][name] = {"anyOf": [*field.get("anyOf", [field]), {"type": "null"}], **outer}
