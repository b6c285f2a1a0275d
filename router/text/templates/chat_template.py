"""Renders a conversation with the model's own chat template, to the same text as `transformers`."""

import json
import re
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from pdserve.common.errors import UserError
from pdserve.common.hub.download import ModelFiles
from pdserve.router.text.templates import history
from pdserve.router.text.templates.control_tokens import ControlTokens
from pdserve.router.text.templates.marks import mark_template
from pdserve.router.text.templates.media_marks import has_media, with_parts
from pdserve.router.text.templates.sandbox import MAX_CPU_S, Sandbox, check_indent, render_limited
from pdserve.router.text.templates.traits import Turn, find_traits, needs_parts

_JINJA = re.compile(r"{[{%]")
# Other names by which templates read a turn's `reasoning_content`. ERNIE's use the first, and GPT-OSS's the second.
_REASONING_NAME = re.compile(r"""[."'](thoughts|thinking|reasoning)\b""")


class RenderError(Exception):
    """The template refused the conversation, or failed on it. The message may quote the conversation."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: dict[str, str],
        controls: ControlTokens | None = None,
        *,
        max_cpu_s: float = MAX_CPU_S,
    ) -> None:
        """With `controls`, the template writes their marks in place of control tokens."""
        environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        # Jinja's own `safe` escapes the strings that are added to its result as HTML, which would break their marks.
        environment.filters["safe"] = str
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = environment.parse(source)
            self.takes_tools = any(name.name == "tools" for name in tree.find_all(nodes.Name))
            if controls:
                mark_template(tree, environment, controls)
                special_tokens = {name: controls.mark(spelling) for name, spelling in special_tokens.items()}
            self._template = environment.compile_limited(tree)
        # Python's own `SyntaxError` is raised for a `break` outside a loop.
        except (TemplateSyntaxError, SyntaxError) as error:
            raise UserError(f"the chat template does not compile: {error}") from error
        self.source = source
        self._controls = controls
        self._max_cpu_s = max_cpu_s
        self._defaults = {**special_tokens, "tools": None, "documents": None}
        self._reasoning_names = sorted(set(_REASONING_NAME.findall(source)))
        # Some of ERNIE-4.5-VL's templates know only OpenAI's types of parts.
        self._media_as_urls = _quotes(source, "image_url") and not _quotes(source, "image")
        self._has_thinking_mode = "thinking_mode" in source
        self._needs_parts = False  # This is the form in which the next line tries the template.
        self._needs_parts = needs_parts(self._try_render)
        self.traits = find_traits(self._try_render, takes_tools=self.takes_tools)
        self._renamed_roles = {"function": "tool"} if self.traits.drops_function_role else {}
        if not _quotes(source, "developer"):
            self._renamed_roles["developer"] = "system"

    def reshape(self, messages: list[Turn]) -> list[Turn]:
        """Returns the turns as `render` gives them to the template, which may be in another order."""
        renamed = self._renamed_roles
        messages = [{**turn, "role": renamed[turn["role"]]} if turn["role"] in renamed else turn for turn in messages]
        if self.traits.drops_system or self.traits.drops_some_system:
            messages = history.with_system_turns_joined(messages, as_user=self.traits.drops_system)
        if self.traits.refuses_parallel_calls:
            messages = history.with_one_call_per_turn(messages)
        if self.traits.needs_text_arguments:
            messages = [history.with_arguments(history.as_text, turn) for turn in messages]
        elif self.traits.needs_object_arguments:
            messages = [history.with_arguments(history.as_object, turn) for turn in messages]
        return messages

    def render(
        self, messages: list[Turn], *, add_generation_prompt: bool, variables: dict[str, Any] | None = None
    ) -> str:
        messages = self.reshape(messages)
        variables = {"add_generation_prompt": add_generation_prompt, **(variables or {})}
        if self._has_thinking_mode:
            variables = _with_thinking_mode(variables)
        try:
            return self._render(messages, variables)
        except RenderError:
            if not history.are_function_tools(variables.get("tools")):
                raise
        # A template that goes through a tool's schema fails on shapes that its author did not expect.
        return self._render(messages, {**variables, "tools": list(map(history.plain_tool, variables["tools"]))})

    def render_continued(self, messages: list[Turn], *, variables: dict[str, Any] | None = None) -> str | None:
        """Renders up to the end of the last turn's content. Returns None if the template leaves that content out."""
        # A template ends every turn, so the text is cut at a sentinel behind the content. The space behind the sentinel
        # shows whether the template trims the content, whose own trailing whitespace must then go too.
        sentinel = uuid.uuid4().hex
        last_turn = {**messages[-1], "content": f"{messages[-1]['content']}{sentinel} "}
        rendered = self.render([*messages[:-1], last_turn], add_generation_prompt=False, variables=variables)
        text, found, rest = rendered.rpartition(sentinel)
        if not found:
            return None
        # A template may write the content twice, and the sentinel must not reach the model.
        text = text.replace(f"{sentinel} ", "").replace(sentinel, "")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: list[Turn], variables: dict[str, Any]) -> str:
        for name in self._reasoning_names:
            messages = [history.with_reasoning_as(name, turn) for turn in messages]
        messages = [
            with_parts(turn, as_urls=self._media_as_urls) if self._needs_parts or has_media(turn) else turn
            for turn in messages
        ]
        try:
            all_variables = {**self._defaults, **variables, "messages": messages}
            return render_limited(self._template, all_variables, max_cpu_s=self._max_cpu_s)
        except Exception as error:  # A template can raise whatever an operation on the client's values raises.
            message = self._controls.unmark(str(error)) if self._controls else str(error)
            raise RenderError(message) from None

    def _try_render(self, messages: list[Turn], add_generation_prompt: bool, tools: list[Turn] | None) -> str | None:
        try:
            return self._render(messages, {"add_generation_prompt": add_generation_prompt, "tools": tools})
        except RenderError:
            return None


def given_template_source(setting: str) -> str:
    """Returns the template of `--chat-template`. A value without Jinja's brackets is taken as a file's name."""
    if _JINJA.search(setting):
        return setting
    source = _read_template_file(Path(setting).expanduser())
    if not _JINJA.search(source):
        raise UserError(f"{setting} is not a Jinja template, or is not saved as UTF-8")
    return source


def find_template_source(files: ModelFiles, use: str = "default") -> str | None:
    """Returns the model's template for `use`. A template file wins over the copy in the tokenizer's config."""
    template_file = "chat_template.jinja" if use == "default" else f"additional_chat_templates/{use}.jinja"
    text = files.read_text(template_file)
    if text is not None:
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


def _quotes(source: str, word: str) -> bool:
    return f"'{word}'" in source or f'"{word}"' in source


def _with_thinking_mode(variables: dict[str, Any]) -> dict[str, Any]:
    """ERNIE-4.5-VL-Thinking's template has `options.thinking_mode` for the switch that others call enable_thinking."""
    is_on = variables.get("enable_thinking")
    options = variables.get("options") or {}
    if not isinstance(is_on, bool) or not isinstance(options, dict):
        return variables
    return {**variables, "options": {**options, "thinking_mode": "open" if is_on else "close"}}


def _read_template_file(path: Path) -> str:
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
    check_indent(indent)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
