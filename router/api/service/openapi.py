"""Builds the OpenAPI document from the same types that requests are checked against and replies are built from."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import msgspec
from fastapi import APIRouter, FastAPI, Response
from fastapi.openapi.utils import get_openapi

from pdserve.router.api.errors import AnthropicErrorReply, ErrorReply, has_anthropic_errors
from pdserve.router.api.service.docs_page import render_page
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.threads import FairThreadPool

_DESCRIPTION_KEY = "x-described"
_REF_TEMPLATE = "#/components/schemas/{name}"
_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer", "description": "Needed if the router was given keys."},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key, as a header."},
}


@dataclass(frozen=True)
class _RouteDescription:
    request: object
    reply: object
    event: object
    needs_key: bool


# FastAPI copies a route's `openapi_extra` as JSON, which cannot hold types. So it holds an index into this list.
_descriptions: list[_RouteDescription] = []


def describe(*, request: object = None, reply: object = None, event: object = None, needs_key: bool = True) -> Json:
    """Returns the `openapi_extra` that puts a route in the document. `event` is the type of a stream's events."""
    description = _RouteDescription(request=request, reply=reply, event=event, needs_key=needs_key)
    if description not in _descriptions:
        _descriptions.append(description)
    return {_DESCRIPTION_KEY: _descriptions.index(description)}


def docs_routes(app: FastAPI) -> APIRouter:
    routes = APIRouter()
    # These routes need no key and their content is slow to build, so it is built once and in a thread.
    document = cache(lambda: _document(app))
    as_json = cache(lambda: msgspec.json.encode(document()))
    as_page = cache(lambda: render_page(document()).encode())
    thread = FairThreadPool("docs", threads=1, per_tenant=1)

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        return Response(await thread.run(as_json), media_type="application/json")

    @routes.get("/docs")
    async def docs() -> Response:
        return Response(await thread.run(as_page), media_type="text/html")

    return routes


def _document(app: FastAPI) -> Json:
    document = get_openapi(title=app.title, version=version("pdserve"), routes=app.routes, servers=app.servers)
    paths: dict[str, Json] = {}
    operations: list[tuple[str, Json, _RouteDescription]] = []
    types: list[object] = [ErrorReply, AnthropicErrorReply]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if _DESCRIPTION_KEY not in operation:
                continue
            description = _descriptions[operation.pop(_DESCRIPTION_KEY)]
            paths.setdefault(path, {})[method] = operation
            operations.append((path, operation, description))
            types += [kind for kind in (description.request, description.reply, description.event) if kind is not None]

    references, components = msgspec.json.schema_components(types, ref_template=_REF_TEMPLATE)
    schemas = dict(zip(types, references, strict=True))
    for path, operation, description in operations:
        operation["responses"] = _responses(path, description, schemas)
        if description.request is not None:
            request_schema = schemas[description.request]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": request_schema}}}
            component_name = request_schema["$ref"].rpartition("/")[2]
            _allow_nulls(components[component_name])
        if description.needs_key:
            # The empty alternative makes the key optional, since a router may have no keys.
            operation["security"] = [{"key": []}, {"x-api-key": []}, {}]
    return {**document, "paths": paths, "components": {"schemas": components, "securitySchemes": _KEY_SCHEMES}}


def _responses(path: str, description: _RouteDescription, schemas: dict[object, Json]) -> Json:
    content = {"application/json": {"schema": schemas.get(description.reply, {})}}
    if description.event is not None:
        data = {"type": "string", "description": "JSON, or `[DONE]`", "x-json": schemas[description.event]}
        content["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": data}}}
    error_type = AnthropicErrorReply if has_anthropic_errors(path) else ErrorReply
    return {
        "200": {"description": "The answer", "content": content},
        "default": {"description": "A failure", "content": {"application/json": {"schema": schemas[error_type]}}},
    }


def _allow_nulls(request: Json) -> None:
    """Makes every optional field of a request's schema accept null, because a null field counts as absent."""
    for name, field in request["properties"].items():
        if name in request.get("required", ()) or {"type": "null"} in field.get("anyOf", ()):
            continue
        annotations = {key: field.pop(key) for key in ("default", "description") if key in field}
        alternatives = field.get("anyOf", [field])
        request["properties"][name] = {"anyOf": [*alternatives, {"type": "null"}], **annotations}
