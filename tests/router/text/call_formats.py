"""A small template for each format of tool calls, and random calls to render with it."""

import functools
import tempfile
from pathlib import Path

from tokenizers import AddedToken

from pdserve.router.text.parsers import deepseek, glm, harmony, hermes, kimi, llama3, mistral, qwen_xml
from tests.router.text.tiny_tokenizers import byte_level_tokenizer, load_tiny_model


def _template(each_call, *, before="", between="", after="", content="{{ m.content }}", comment=""):
    """`each_call` sees the call as `c`, and its function as `f`."""
    return (
        "{# " + comment + " #}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }}{% if m.content %}" + content + "{% endif %}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}" + between + "{% endif %}" + each_call + "{% endfor %}" + after + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


def _deepseek(template):
    return template.replace("<|", "<\uff5ctool▁").replace("|>", "\uff5c>")


_NEWLINE = "{{ '\\n' }}"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "<arg_value>{{ v if v is string else v | tojson }}</arg_value>"
_PYTHON_VALUE = "{{ v | tojson if v is iterable and v is not string else v }}"
_DEEPSEEK_SECTION = {"before": "<|calls▁begin|>", "after": "<|calls▁end|>"}

FORMATS = {
    "hermes": (hermes.TOOLS, _template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between=_NEWLINE)),
    "llama3": (
        llama3.TOOLS,
        _template(
            '{"name": "{{ f.name }}", "parameters": ' + _JSON + "}",
            before="<|python_tag|>",
            between="; ",
            comment="<|start_header_id|>ipython",
        ),
    ),
    "glm45": (
        glm.TOOLS_45,
        _template(
            "<tool_call>{{ f.name }}\n"
            + _each_argument("<arg_key>{{ k }}</arg_key>\n" + _VALUE + "\n")
            + "</tool_call>",
            between=_NEWLINE,
        ),
    ),
    "glm47": (
        glm.TOOLS_47,
        _template("<tool_call>{{ f.name }}" + _each_argument("<arg_key>{{ k }}</arg_key>" + _VALUE) + "</tool_call>"),
    ),
    "qwen_xml": (
        qwen_xml.TOOLS,
        _template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each_argument("<parameter={{ k }}>\n" + _PYTHON_VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            between=_NEWLINE,
        ),
    ),
    "deepseek_v3": (
        deepseek.TOOLS_V3,
        _deepseek(
            _template(
                "<|call▁begin|>function<|sep|>{{ f.name }}\n```json\n" + _JSON + "\n```<|call▁end|>",
                between=_NEWLINE,
                **_DEEPSEEK_SECTION,
            )
        ),
    ),
    "deepseek_v31": (
        deepseek.TOOLS_V31,
        _deepseek(_template("<|call▁begin|>{{ f.name }}<|sep|>" + _JSON + "<|call▁end|>", **_DEEPSEEK_SECTION)),
    ),
    "kimi": (
        kimi.TOOLS,
        _template(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
            before="<|tool_calls_section_begin|>",
            after="<|tool_calls_section_end|>",
        ),
    ),
    "mistral": (mistral.TOOLS, _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON)),
    "mistral_list": (
        mistral.LISTED_TOOLS,
        _template("{{ f | tojson }}", before="[TOOL_CALLS][", between=", ", after="]"),
    ),
    "harmony": (
        harmony.TOOLS,
        _template(
            "<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON,
            content="<|start|>assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>",
            between="<|call|>",
        ),
    ),
}


@functools.cache
def format_model(name, *, special):
    """The format's tags are either special tokens or plain text."""
    tool_format, template = FORMATS[name]
    tokenizer = byte_level_tokenizer()
    if special:
        tokenizer.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in tool_format.markers])
    with tempfile.TemporaryDirectory() as folder:
        return load_tiny_model(Path(folder), tokenizer, {"chat_template.jinja": template})


def rendered_answer(model, calls, content=""):
    """Returns the assistant's turn that makes `calls`, as the model's template writes it."""
    tool_calls = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turns = [{"role": "assistant", "content": content, "tool_calls": tool_calls}]
    if model.tool_format is kimi.TOOLS:
        turns = model.fit_history(turns)
    text = model.tool_template.render(turns, add_generation_prompt=False)
    return model.controls.unmark(text).removeprefix("[assistant]")


PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"$ref": "#/$defs/ratio"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "options": {"type": "object"},
        "file path": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", "true", "high"]},
    },
    "$defs": {"ratio": {"type": ["number", "null"]}},
}
SCHEMAS = dict.fromkeys(["get", "get_all", "function", "mcp.files-read"], PARAMETERS)
_FRAGMENTS = [*'{}[]",:<>\\\n\t é中😀', "12", "true", "word", "```", "</", "<b>", "<tool_call>", "[ARGS]", "<|end|>"]


def random_calls(chance):
    """Returns one to three calls, each as a name and arguments that fit `PARAMETERS`."""

    def text():
        return "".join(chance.choices(_FRAGMENTS, k=chance.randrange(5)))

    def arguments():
        values = {
            "text": text(),
            "count": chance.randint(-99, 10**20),
            "ratio": chance.choice([None, 0.25, -3]),
            "flag": chance.random() < 0.5,
            "items": [text(), 1, None][: chance.randrange(4)],
            "options": {text(): [text(), {"on": True}]},
            "file path": chance.choice([None, "notes", "7", text()]),
            "level": chance.choice(["1", "true", "high"]),
        }
        share = chance.random()
        return {key: value for key, value in values.items() if chance.random() < share}

    return [(chance.choice(list(SCHEMAS)), arguments()) for _ in range(chance.randint(1, 3))]
