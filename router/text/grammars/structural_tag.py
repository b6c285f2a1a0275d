"""vLLM's structural tags, which describe an answer as text with constrained stretches between tags."""

import re
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.builder import json_part, lark_part, regex_part
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.grammars.lark import ANY_TEXT, literal, spell, tag_token, without

MAX_FORMATS = 4096
MAX_TRIGGERS = 64
MAX_TAG_CHARS = 1024
_BRACKETED = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


class StructuralTagError(Exception):
    """The structural tag is malformed, or asks for something that cannot be enforced."""


class _Format(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: Json | bool
    style: str = "json"


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _AnyText(_Format, tag="any_text"):
    excludes: list[str] = []


class _Sequence(_Format, tag="sequence"):
    elements: list["_AnyFormat"]


class _Or(_Format, tag="or"):
    elements: list["_AnyFormat"]


class _Tag(_Format, tag="tag"):
    begin: str
    content: "_AnyFormat"
    end: str | list[str]


class _Tags(_Format, kw_only=True):
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class _TriggeredTags(_Tags, tag="triggered_tags"):
    triggers: list[str]
    excludes: list[str] = []


class _SeparatedTags(_Tags, tag="tags_with_separator"):
    separator: str


_AnyFormat = (
    _ConstString | _JsonSchema | _Regex | _Grammar | _AnyText | _Sequence | _Or | _Tag | _TriggeredTags | _SeparatedTags
)


class _Structure(Struct):
    begin: str
    end: str
    schema: Json | bool = True


class _StructuralTag(Struct):
    """Has either `format`, or `structures` and `triggers`, which are the older form."""

    format: _AnyFormat | None = None
    structures: list[_Structure] | None = None
    triggers: list[str] | None = None


def structural_tag_parts(tag: Json, tokenizer: Tokenizer, check_lark: Callable[[str], None]) -> list[Json]:
    """Returns the grammar's parts, of which the first refers to the others. `check_lark` sees each Lark grammar."""
    try:
        parsed = msgspec.convert(tag, _StructuralTag)
    except msgspec.ValidationError as error:
        raise StructuralTagError(str(error)) from None
    top = parsed.format
    if top is None:
        if parsed.structures is None or parsed.triggers is None:
            raise StructuralTagError("a structural_tag needs either format, or structures and triggers")
        tags = [_Tag(begin=each.begin, content=_JsonSchema(each.schema), end=each.end) for each in parsed.structures]
        top = _TriggeredTags(tags=tags, triggers=parsed.triggers)
    builder = _Builder(tokenizer, check_lark)
    body = builder.build(top, ends=[])
    rules = [f"{name}: {definition}" for definition, name in builder.rules.items()]
    source = "\n".join([f"start: {body}", *rules])
    check_lark(source)
    return [lark_part(source), *builder.parts]


class _Builder:
    def __init__(self, tokenizer: Tokenizer, check_lark: Callable[[str], None]) -> None:
        self.rules: dict[str, str] = {}  # The head of each rule, by its definition.
        self.parts: list[Json] = []
        self._tokenizer = tokenizer
        self._check_lark = check_lark
        self._num_formats = 0
        self._num_chars = 0

    def build(self, node: _AnyFormat, *, ends: Sequence[str] | None) -> str:
        """Returns the Lark for `node` and then one of `ends`, because only what follows free text can end it.

        `ends` is empty at the end of the answer, and None if another format follows.
        """
        self._num_formats += 1
        if self._num_formats > MAX_FORMATS:
            raise StructuralTagError(f"it has more than {MAX_FORMATS} formats")
        match node:
            case _AnyText():
                return self._free_text(node.excludes, ends)
            case _TriggeredTags():
                return self._triggered_tags(node, ends)
            case _Or():
                return _one_of([self.build(element, ends=ends) for element in node.elements])
            case _Sequence() if node.elements:
                earlier = [self.build(element, ends=None) for element in node.elements[:-1]]
                return " ".join([*earlier, self.build(node.elements[-1], ends=ends)])
        return self._bounded(node) + (" " + _one_of([self._text(end) for end in ends]) if ends else "")

    def _bounded(self, node: _AnyFormat) -> str:
        match node:
            case _ConstString():
                return self._text(node.value)
            case _JsonSchema(style="json", json_schema=schema) if schema is not False:
                return self._add_part(json_part({} if schema is True else schema))
            case _Regex():
                return self._add_part(regex_part(node.pattern))
            case _Grammar():
                self._check_lark(node.grammar)
                return self._add_part(lark_part(node.grammar))
            case _Tag():
                return f"{self._text(node.begin)} {self._after_begin(node)}"
            case _SeparatedTags():
                tag = self._add_rule("tag", _one_of([self.build(tag, ends=None) for tag in node.tags]))
                further = "" if node.stop_after_first else f"({self._text(node.separator)} {tag})*"
                return f"({tag} {further})" + ("" if node.at_least_one else "?")
        raise StructuralTagError("a sequence needs elements, and a json_schema the style json and a schema")

    def _after_begin(self, tag: _Tag) -> str:
        ends = [tag.end] if isinstance(tag.end, str) else tag.end
        if len(ends) > MAX_TRIGGERS or any(len(text) > MAX_TAG_CHARS for text in (tag.begin, *ends)):
            raise StructuralTagError(f"a tag may have {MAX_TRIGGERS} ends, and each {MAX_TAG_CHARS} characters")
        return self.build(tag.content, ends=ends if any(ends) else None)

    def _triggered_tags(self, node: _TriggeredTags, ends: Sequence[str] | None) -> str:
        if len(node.triggers) > MAX_TRIGGERS:
            raise StructuralTagError(f"it has more than {MAX_TRIGGERS} triggers")
        at_once = []
        after_text = []
        for tag in node.tags:
            triggers = [trigger for trigger in node.triggers if trigger and tag.begin.startswith(trigger)]
            if len(triggers) != 1:
                raise StructuralTagError(f"exactly one trigger must be a prefix of {tag.begin[:100]!r}")
            rest = self._add_rule("content", self._after_begin(tag))
            at_once.append(f"{self._text(tag.begin)} {rest}")
            after_text.append(f"{self._text_until(tag.begin, len(triggers[0]), node.excludes)} {rest}")
        closing = _one_of([self._text(end) for end in ends]) if ends else '""'
        if node.stop_after_first and node.at_least_one:
            return f"{_one_of(at_once)} {closing}"
        last_text = self._free_text(node.excludes, ends)
        if node.stop_after_first:
            return _one_of([f"{_one_of(after_text)} {closing}", last_text])
        first = _one_of(at_once) if node.at_least_one else ""
        return f"{first} {_one_of(after_text)}* {last_text}"

    def _free_text(self, excludes: Sequence[str], ends: Sequence[str] | None) -> str:
        if ends is None:
            raise StructuralTagError("any_text and triggered_tags must end the answer, or a tag that has an end")
        return _one_of([self._text_until(end, len(end), excludes) for end in ends] or [self._prose(excludes)])

    def _text_until(self, text: str, trigger_chars: int, excludes: Sequence[str]) -> str:
        """Returns the Lark for free text and then `text`, whose first `trigger_chars` characters end the free text."""
        self._count_chars(len(text))
        prose = self._prose(excludes)
        before_token = ""
        for piece in _BRACKETED.split(text):
            if len(before_token) >= trigger_chars:
                break
            if tag_token(piece, self._tokenizer) is not None:
                # Free text never matches a tag's token, so it ends there by itself.
                head = self._add_rule("HEAD", f"{prose} {literal(before_token)}") if before_token else prose
                return f"{head} {self._text(text.removeprefix(before_token))}"
            before_token += piece
        head = self._add_rule("head", f"{prose} {literal(text[:trigger_chars])}", attribute="[lazy]")
        return f"{head} {self._text(text[trigger_chars:])}"

    def _prose(self, excludes: Sequence[str]) -> str:
        if len(excludes) > MAX_TRIGGERS or any(len(text) > MAX_TAG_CHARS for text in excludes):
            raise StructuralTagError(f"excludes may have {MAX_TRIGGERS} strings of {MAX_TAG_CHARS} characters")
        self._count_chars(sum(map(len, excludes)))
        return self._add_rule("PROSE", " & ".join([ANY_TEXT, *map(without, filter(None, excludes))]))

    def _text(self, text: str) -> str:
        self._count_chars(len(text))
        return spell(_BRACKETED.split(text), self._tokenizer) or '""'

    def _count_chars(self, num_chars: int) -> None:
        """Ends and excludes are spelled again for each format inside them, so a small tag can ask for a huge text."""
        self._num_chars += num_chars + 1
        if self._num_chars > MAX_GRAMMAR_BYTES:
            raise StructuralTagError(f"its grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")

    def _add_rule(self, prefix: str, definition: str, attribute: str = "") -> str:
        head = self.rules.setdefault(definition, f"{prefix}{len(self.rules)}{attribute}")
        return head.partition("[")[0]

    def _add_part(self, part: Json) -> str:
        name = f"tagged{len(self.parts)}"
        self.parts.append({"name": name, **part})
        return f"@{name}"


def _one_of(alternatives: Sequence[str]) -> str:
    if not alternatives:
        raise StructuralTagError("a list of tags or of elements must not be empty")
    return "(" + " | ".join(alternatives) + ")"
