"""Turns a tool's JSON schema into a grammar for arguments that are written as XML.

Each argument gets a rule. A string is bare text, so its keywords become regular expressions. Any other value is JSON,
which llguidance holds to its schema.
"""

from collections import defaultdict
from typing import Any

import msgspec
from tokenizers import Tokenizer

from pdserve.common.sampling import MAX_GRAMMAR_BYTES
from pdserve.router.text.grammars.json_schema import DEFINITIONS, OPTIONS, Json, walk
from pdserve.router.text.grammars.lark import ANY_TEXT, literal, regex, spell, tag_token, without
from pdserve.router.text.grammars.string_formats import STRING_FORMATS
from pdserve.router.text.parsers import schemas
from pdserve.router.text.parsers.base import XmlArguments
from pdserve.router.text.parsers.schemas import ALL_TYPES, Branch, SchemaError
from pdserve.router.text.parsers.tagged import is_readable_name

_MAX_STEPS = 500_000  # The work on all tools together. An ordinary argument takes about five steps.
_UNENFORCED_KEYWORDS = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
# The parser takes such text for a value of that type, so in a union with the type it cannot be a string. Nor can a
# string go on from there as the end of a value does: the lexer would stay in that string, and never goes back.
_MORE = r"([\n<](?s:.*))?"
_LOOKALIKES = {
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?" + _MORE,
    "boolean": "([tT]rue|[fF]alse)" + _MORE,
    "null": "(null|None)" + _MORE,
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class XmlGrammar:
    """Collects the Lark rules and the JSON parts for the arguments of a request's tools."""

    def __init__(self, xml: XmlArguments, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self.parts: list[Json] = []
        self._xml = xml
        self._tokenizer = tokenizer
        self._names: dict[bytes, str] = {}  # Many arguments have the same schema, and they share a rule or a part.
        self._size_bytes = 0
        self._steps = 0

    def arguments(self, root: Json) -> str:
        """Returns the Lark for one tool's arguments. `root` is the schema in a `json_part`."""
        is_lenient = root["x-guidance"]["lenient"]
        if not is_lenient:
            # No rule uses this part. It makes llguidance refuse the same keywords as in any other format.
            self._add_part(root)
            _check_references(root)
        try:
            objects = [branch for branch in self._branches(root, root) if "object" in schemas.branch_types(branch)]
            tags = self._tags(objects, root)
            options = [self._object(branch, root, own_tags) for branch, own_tags in zip(objects, tags, strict=True)]
            if not options:
                raise SchemaError("the schema allows no object as the arguments")
        except SchemaError:
            if not is_lenient or self._size_bytes > MAX_GRAMMAR_BYTES:
                raise
            options = [self._object([], root, tags=[])]
        return "(" + " | ".join(options) + ")"

    def _tags(self, objects: list[Branch], root: Json) -> list[list[str]]:
        """Returns, for each branch of a `oneOf`, the arguments whose constants tell it from other branches.

        These must be written even if the schema does not require them. Without them, a call would fit several branches.
        """
        tags: list[list[str]] = [[] for _ in objects]
        if not any("oneOf" in schema or "discriminator" in schema for branch in objects for schema in branch):
            return tags
        values_by_key: dict[str, dict[int, set[bytes]]] = defaultdict(dict)
        for index, branch in enumerate(objects):
            for key in _listed_keys(branch):
                self._spend(len(branch))
                if values := _constant_values(self._branches(schemas.argument_schema(branch, key), root)):
                    values_by_key[key][index] = values
        for key, values_by_branch in values_by_key.items():
            if not set.intersection(*values_by_branch.values()):
                for index in values_by_branch:
                    tags[index].append(key)
        return tags

    def _object(self, branch: Branch, root: Json, tags: list[str]) -> str:
        for keyword in _UNENFORCED_KEYWORDS:
            if not root["x-guidance"]["lenient"] and any(keyword in schema for schema in branch):
                raise SchemaError(f"{keyword} cannot be enforced on the arguments themselves in this model's format")
        required = dict.fromkeys(str(key) for schema in branch for key in schemas.listed(schema, "required"))
        required |= dict.fromkeys(tags)
        keys = _listed_keys(branch) | required
        sequence = []
        for key in keys:
            self._spend(len(branch))
            if not is_readable_name(key, ends=self._xml.before_value[0][0]):
                raise SchemaError(f"an argument cannot be named {key[:100]!r} in this model's format")
            argument = self._argument(literal(key), schemas.argument_schema(branch, key), root)
            if argument:
                sequence.append(argument if key in required else f"{argument}?")
            elif key in required:
                raise SchemaError(f"the required argument {key[:100]!r} can have no value")
        other_key = " & ".join([r"/[^<>\s]([^<>\n]*[^<>\s])?/", *(f"~{literal(key)}" for key in keys)])
        other_schema = schemas.argument_schema(branch, None)
        if other_schema is not False and (
            other := self._argument(self._add_rule("KEY", other_key), other_schema, root)
        ):
            sequence.append(f"{other}*")
        return " ".join(sequence) or '""'

    def _argument(self, key: str, schema: object, root: Json) -> str:
        """Returns the name of one argument's rule, or an empty string if no value fits its schema."""
        xml = self._xml
        is_lenient = root["x-guidance"]["lenient"]
        branches = self._branches(schema, root)
        types = frozenset[str]().union(*map(schemas.branch_types, branches))
        end = spell((xml.value_padding, xml.value_end), self._tokenizer)
        values = []
        if "string" in types:
            string_branches = [branch for branch in branches if "string" in schemas.branch_types(branch)]
            strings = [_string(branch, is_lenient=is_lenient) for branch in string_branches]
            terms = ["(" + " | ".join(strings) + ")", without(xml.value_end)]
            terms += [f"~{regex(_LOOKALIKES[name])}" for name in sorted(types - {"string"})]
            text = f"({' & '.join(terms)}) {spell([xml.value_padding], self._tokenizer)}"
            value_end = spell([xml.value_end], self._tokenizer)
            if tag_token(xml.value_end, self._tokenizer) is None:
                # The lexer never goes back, so the end must be a part of the same terminal as the text.
                values.append(self._add_rule("STRING", f"{text} {value_end}"))
            else:
                values.append(f"{self._add_rule('STRING', text)} {value_end}")
        if any(schemas.branch_types(branch, heeds_nullable=is_lenient) - {"string"} for branch in branches):
            if "string" in types:
                schema = {"allOf": [schema, {"type": sorted(ALL_TYPES - {"string"})}]}
            values.append(f"@{self._add_part(_standalone(schema, root))} {end}")
        if not values:
            return ""
        before_key = spell(xml.before_key, self._tokenizer)
        before_value = spell(xml.before_value, self._tokenizer)
        after_value = spell(xml.after_value, self._tokenizer)
        return self._add_rule("argument", f"{before_key} {key} {before_value} ({' | '.join(values)}) {after_value}")

    def _branches(self, schema: object, root: Json) -> list[Branch]:
        return schemas.branches(schema, root, self._spend)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError("the tools have too many references and unions in all")

    def _add_rule(self, prefix: str, body: str) -> str:
        name, is_new = self._name(prefix, body.encode())
        if is_new:
            self.rules.append(f"{name}: {body}")
        return name

    def _add_part(self, schema: Json) -> str:
        name, is_new = self._name("value", msgspec.json.encode(schema))
        if is_new:
            self.parts.append({"name": name, "json_schema": schema})
        return name

    def _name(self, prefix: str, content: bytes) -> tuple[str, bool]:
        """Returns the name for a rule or a part, and whether it is a new one."""
        is_new = content not in self._names
        # Repeats count a little too, because references let a small schema ask for a great deal of work.
        self._size_bytes += len(content) if is_new else len(content) // 8
        if self._size_bytes > MAX_GRAMMAR_BYTES:
            raise SchemaError(f"it is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return self._names.setdefault(content, f"{prefix}{len(self._names)}"), is_new


def _check_references(root: Json) -> None:
    """llguidance also follows anchors and ids. Here they would lead nowhere, and so allow any value."""
    for pointer, schema in walk(root):
        if isinstance(reference := schema.get("$ref"), str) and schemas.resolve(reference, root) is None:
            raise SchemaError(f"{pointer[:200]}/$ref must be a JSON pointer into the schema in this model's format")


def _listed_keys(branch: Branch) -> dict[str, None]:
    return dict.fromkeys(key for schema in branch for key in schemas.properties(schema))


def _constant_values(branches: list[Branch]) -> set[bytes]:
    """Returns the JSON of the values that an argument may have. The set is empty unless the schema lists them all."""
    values: set[bytes] = set()
    for branch in branches:
        constants = next(filter(None, map(schemas.constants, branch)), None)
        if constants is None:
            return set()
        values.update(map(msgspec.json.encode, constants))
    return values


def _string(branch: Branch, *, is_lenient: bool) -> str:
    """Returns a terminal for the bare strings that satisfy a branch."""
    terms = []
    for schema in branch:
        if choices := [literal(value) for value in schemas.constants(schema) if isinstance(value, str)]:
            terms.append("(" + " | ".join(choices) + ")")
        if is_lenient:
            # A pattern or a length that does not compile would sink the whole grammar.
            continue
        if isinstance(pattern := schema.get("pattern"), str):
            terms.append(_search(pattern))
        if str(schema.get("format")) in STRING_FORMATS:
            terms.append(regex(STRING_FORMATS[schema["format"]]))
        if type(min_length := schema.get("minLength")) is int and min_length > 0:
            terms.append(f"/(?s:.{{{min_length},}})/")
        if type(max_length := schema.get("maxLength")) is int and max_length >= 0:
            terms.append(f"/(?s:.{{0,{max_length}}})/")
    return "(" + " & ".join(terms or [ANY_TEXT]) + ")"


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored. Lark's always match the whole."""
    before = "" if "^" in pattern.replace("[^", "").replace("\\^", "") else "(?s:.*)"
    after = "" if "$" in pattern.replace("\\$", "") else "(?s:.*)"
    return regex(f"{before}(?:{pattern}){after}")


def _standalone(schema: object, root: Json) -> Json:
    """Returns a schema from within `root` together with the definitions that it refers to."""
    references: dict[str, str] = {}
    pending: list[str] = []

    def relink(original: object) -> Any:
        copy = msgspec.json.decode(msgspec.json.encode(original))
        for _, node in walk(copy):
            for keyword in (OPTIONS, *DEFINITIONS):
                node.pop(keyword, None)
            if isinstance(reference := node.get("$ref"), str):
                if reference not in references:
                    references[reference] = str(len(references))
                    pending.append(reference)
                node["$ref"] = f"#/$defs/{references[reference]}"
        return copy

    own_keywords = relink(schema) if isinstance(schema, dict) else {}
    standalone = {"x-guidance": root["x-guidance"], **own_keywords, "$defs": {}}
    for reference in pending:
        target = schemas.resolve(reference, root)
        standalone["$defs"][references[reference]] = {} if target is None else relink(target)
    return standalone
