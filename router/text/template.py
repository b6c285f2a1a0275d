"""Renders a conversation with the model's own chat template, to the same text as `transformers`."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdcluster.errors import UserError
from pdcluster.hub import ModelFiles

_JINJA = re.compile(r"{[{%]")


class RenderError(Exception):
    """The template refused the conversation, or failed on it. The message may quote the conversation."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        # A template is code that came with a download, so it runs in the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except (TemplateSyntaxError, SyntaxError) as error:  # Python's own, for a `break` outside a loop
            raise UserError(f"the chat template does not compile: {error}") from error
        self.source = source
        self.takes_tools = any(name.name == "tools" for name in environment.parse(source).find_all(nodes.Name))
        self._defaults = {**special_tokens, "tools": None, "documents": None}
        self._has_developer_role = re.search("""["']developer["']""", source) is not None

    def render(
        self, messages: list[dict[str, Any]], *, add_generation_prompt: bool, variables: dict[str, Any] | None = None
    ) -> str:
        if not self._has_developer_role:
            messages = [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        context = {**self._defaults, "add_generation_prompt": add_generation_prompt, **(variables or {})}
        try:
            return self._template.render({**context, "messages": messages})
        except Exception as error:  # A template can raise whatever an operation on the client's values raises.
            raise RenderError(str(error)) from error


def given_template_source(setting: str) -> str:
    """`--chat-template` is a template if it has Jinja's brackets, and otherwise a file's name."""
    if _JINJA.search(setting):
        return setting
    source = _read(Path(setting).expanduser())
    if not _JINJA.search(source):
        raise UserError(f"{setting} is not a Jinja template, or is not saved as UTF-8")
    return source


def find_template_source(files: ModelFiles, use: str = "default") -> str | None:
    """Returns the model's template for `use`. A file of its own wins over the copy in the tokenizer's settings."""
    own_file = "chat_template.jinja" if use == "default" else f"additional_chat_templates/{use}.jinja"
    if (text := files.read_text(own_file)) is not None:
        return text
    for name in ("chat_template.json", "tokenizer_config.json"):
        source = files.read_json(name, required=False).get("chat_template")
        if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
            source = next((entry.get("template") for entry in source if entry.get("name") == use), None)
        elif use != "default":
            continue
        if not source:
            continue
        if not isinstance(source, str):
            raise UserError(f"chat_template in {files.folder / name} must be a string or a list of named templates")
        return source
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read the chat template {path}: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Serving only needs its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
