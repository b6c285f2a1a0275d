"""Shows the OpenAPI document as one page. The page loads nothing else, so it works without internet access."""

import json
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

_BOUND_FORMATS = {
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
<p>Point an OpenAI client at <code>{{ servers[0].url if servers }}/v1</code>.
For tools, this page is also <a href="openapi.json">openapi.json</a>.
<h2>Routes</h2>
<table><tr><th>route<th>what it does<th>request<th>answer
{% for path, methods in paths.items() %}{% for method, operation in methods.items() %}
<tr><td><code>{{ method | upper }}&nbsp;{{ path }}</code><td>{{ prose(operation.description) }}
<td>{% if operation.requestBody %}{{ type_of(operation.requestBody.content["application/json"].schema) }}{% endif %}
<td>{{ type_of(operation.responses["200"].content["application/json"].schema) }}
{% if "text/event-stream" in operation.responses["200"].content %}<small>or a stream</small>{% endif %}
{% endfor %}{% endfor %}</table>
<p>A failure is an <a href="#ErrorReply">ErrorReply</a>,
or under <code>/v1/messages</code> an <a href="#AnthropicErrorReply">AnthropicErrorReply</a>.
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
    template = Environment(autoescape=True).from_string(_PAGE)
    return template.render(document, type_of=_type_of, prose=_prose)


def _prose(text: str) -> Markup:
    """Escapes a description, and shows what it has in backticks as code."""
    html = Markup()
    for index, part in enumerate(str(text).split("`")):
        is_code = index % 2 == 1
        html += Markup("<code>{}</code>").format(part) if is_code else part
    return html


def _type_of(schema: dict[str, Any]) -> Markup:
    """Describes a JSON schema's type and bounds in a few words."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return Markup('<a href="#{0}">{0}</a>').format(name)
    if "anyOf" in schema or "enum" in schema:
        types = [_type_of(alternative) for alternative in schema.get("anyOf", ())]
        values = [json.dumps(value) for value in schema.get("enum", ())]
        return Markup(" | ").join([*types, *values])
    html = Markup("{}").format(schema.get("type", "any"))
    if inner := schema.get("items") or schema.get("additionalProperties"):
        html += Markup(" of [{}]").format(_type_of(inner))
    bounds = [words.format(schema[keyword]) for keyword, words in _BOUND_FORMATS.items() if keyword in schema]
    if bounds:
        html += Markup(" <small>{}</small>").format(", ".join(bounds))
    return html
