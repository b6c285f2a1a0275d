"""Shows the OpenAPI document as one page that loads nothing else, so it works where there is no internet."""

import json
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

_BOUNDS = {
    "minimum": "≥ {}",
    "maximum": "≤ {}",
    "minLength": "≥ {} characters",
    "maxLength": "≤ {} characters",
    "minItems": "≥ {} items",
    "maxItems": "≤ {} items",
    "maxProperties": "≤ {} entries",
}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ info.title }} API</title><link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid #8884 }
h3 { margin: 2rem 0 .3rem } small { opacity: .7 }
</style>
<h1>{{ info.title }} {{ info.version }}</h1>
<p>Point an OpenAI client at <code>/v1</code>. For tools, this page is also <a href="openapi.json">openapi.json</a>.
<h2>Routes</h2>
<table><tr><th>route<th>what it does<th>request<th>answer
{% for path, methods in paths.items() %}{% for method, operation in methods.items() %}
<tr><td><code>{{ method | upper }}&nbsp;{{ path }}</code><td>{{ prose(operation.description) }}
<td>{% if operation.requestBody %}{{ type_of(operation.requestBody.content["application/json"].schema) }}{% endif %}
<td>{{ type_of(operation.responses["200"].content["application/json"].schema) }}
{% if "text/event-stream" in operation.responses["200"].content %}<small>or a stream</small>{% endif %}
{% endfor %}{% endfor %}</table>
<p>A failure is an <a href="#ErrorReply">ErrorReply</a>.
<h2>Types</h2>
{% for name, schema in components.schemas | dictsort %}<h3 id="{{ name }}">{{ name }}</h3>
{{ prose(schema.description) }}
<table><tr><th>field<th>type<th>default
{% for field, kind in schema.get("properties", {}).items() %}
<tr><td><code>{{ field }}</code><td>{{ type_of(kind) }}
<td>{% if field in schema.required %}<small>required</small>
{% elif kind.default is defined and kind.default is not none %}<code>{{ kind.default | tojson }}</code>{% endif %}
{% endfor %}</table>{% endfor %}
</html>"""


def render_page(document: dict[str, Any]) -> str:
    return Environment(autoescape=True).from_string(_PAGE).render(document, type_of=_type_of, prose=_prose)


def _prose(text: str) -> Markup:
    parts = enumerate(str(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if place % 2 else part for place, part in parts)


def _type_of(schema: dict[str, Any]) -> Markup:
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema or "enum" in schema:
        return Markup(" | ").join([*map(_type_of, schema.get("anyOf", ())), *map(json.dumps, schema.get("enum", ()))])
    shown = Markup("{}").format(schema.get("type", "any"))
    if inner := schema.get("items") or schema.get("additionalProperties"):
        shown += Markup(" of [{}]").format(_type_of(inner))
    bounds = ", ".join(words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema)
    return shown + Markup(" <small>{}</small>").format(bounds) if bounds else shown
