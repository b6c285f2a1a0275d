"""Rewrites the arguments and the config file of `pdctl serve` as pdserve's own flags."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from typer.core import TyperCommand

from pdserve.cli.compat.foreign_flags import FLAG_ALIASES, FOREIGN_FLAGS, VALUE_ALIASES
from pdserve.cli.compat.json_flags import (
    JSON_FLAGS,
    LIMIT_MM_PER_PROMPT,
    dotted_member,
    merge_values,
    object_json,
    parse_object,
    pop_value,
)
from pdserve.cli.compat.served_names import SERVED_MODEL_NAME, name_flags, pop_further_words
from pdserve.cli.flags import refuse_blank_variable, variable
from pdserve.cli.terminal import printable, warn
from pdserve.common.errors import UserError
from pdserve.common.settings import GUARDS, flag, is_blank

# Maps a flag's name, without the leading dashes, to its value: a bool for a switch, or else text, or a list or
# mapping from a config file.
Flags = dict[str, Any]
# Maps the name of each known flag to whether it is a switch, which takes no value.
KnownFlags = Mapping[str, bool]

_MEDIA_DOMAINS = "allowed-media-domains"
_FLAGS_OF_SEVERAL_WORDS = (SERVED_MODEL_NAME, _MEDIA_DOMAINS)
_GRAPH_CONFIG = "graph-optimization-config"
_NEVER_BLANK = {flag(name).removeprefix("--") for name in GUARDS} | {"ssl-ca-certs"}
# This key in `Flags` is no flag. It is set if the word taken for the model came just after --api-key, for which other
# servers take several words.
_FLAG_BEFORE_MODEL = "flag before model"
_SEVERAL_KEYS_HINT = "put them in a file for --api-keys-file"
_VLLM_KEEP_ALIVE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
_TOKEN_COUNT_FLAGS = ("max-model-len", "max-num-batched-tokens")
_SUFFIX_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        own_flags = {}
        for parameter in self.params:
            spelling = parameter.opts[0]
            if spelling.startswith("--"):
                has_no_form = bool(parameter.secondary_opts)  # Only switches have a --no- form.
                own_flags[spelling.removeprefix("--")] = has_no_form
        return super().parse_args(ctx, translate(args, own_flags))


def translate(arguments: list[str], own_flags: KnownFlags) -> list[str]:
    """Returns arguments that use only `own_flags`. Any other flag is translated, warned of or refused."""
    flags = _read_flags(arguments, own_flags)
    if "api-key" not in flags and "api-keys-file" not in flags and (key := _api_key_from_foreign_variable()):
        flags["api-key"] = key
    if not os.environ.get(variable("http_timeout_keep_alive")) and (timeout := os.environ.get(_VLLM_KEEP_ALIVE)):
        flags.setdefault("http-timeout-keep-alive", timeout)
    if "seed" in flags and flags.get("load-format") != "dummy":
        warn("--seed is only for --load-format dummy; a request's own seed makes its sampling repeatable")
    if flags.pop("language-model-only", False):
        flags[LIMIT_MM_PER_PROMPT] = "image=0,video=0"
    if flags.get("tokenizer") == flags.get("model"):
        flags.pop("tokenizer", None)
    if flags.get("splitwise-role") in ("prefill", "decode"):
        # These roles run no router, so --host and --port are the node's, as they are for `pdctl node`.
        renamed = {"host": "node-host", "port": "node-port"}
        flags = {renamed.get(name, name): value for name, value in flags.items()}
    translated = []
    for name, value in flags.items():
        if name not in own_flags:
            _warn_or_refuse(name, value)
        elif isinstance(value, bool):
            translated.append(f"--{name}" if value else f"--no-{name}")
        elif name == SERVED_MODEL_NAME and isinstance(value, list):
            translated += name_flags(value)
        elif (text := _translate_value(name, value)) is not None:
            translated.append(f"--{name}={text}")
    return translated


def _read_flags(arguments: list[str], own_flags: KnownFlags) -> Flags:
    """Reads the command line and the config file that it names. The command line wins."""
    known = {name: foreign.is_switch for name, foreign in FOREIGN_FLAGS.items()}
    known |= {_GRAPH_CONFIG: False, "use-cudagraph": True, "language-model-only": True}
    known |= own_flags
    from_command_line = _collect(_parse_command_line(arguments, known))
    flag_before_model = from_command_line.pop(_FLAG_BEFORE_MODEL, None)
    path = from_command_line.pop("config", None)
    flags = _collect(_parse_file(path, known)) if path else {}
    for words in reversed(list(from_command_line.values())):
        if isinstance(words, list) and len(words) > 1 and "model" not in flags | from_command_line:
            # In `pdctl serve --served-model-name NAME MODEL`, the last word is no name.
            from_command_line["model"] = words.pop()
    if flag_before_model and "model" in flags:
        # The file names the model, so the word that was taken for the model is a second value of that flag.
        raise _extra_word_error(flag_before_model)
    for name, value in from_command_line.items():
        flags[name] = merge_values(name, flags.get(name), value)
    return flags


def _collect(pairs: Iterator[tuple[str, Any]]) -> Flags:
    """Collects the flags of one source. A repeated flag keeps its last value, except that dotted members add up."""
    flags: Flags = {}
    for name, value in pairs:
        if name == "api-key" and flags.get(name, value) != value:
            raise UserError(f"--api-key is given twice; {_SEVERAL_KEYS_HINT}")
        flags[name] = merge_values(name, flags.get(name), value)
    flags = _translate_graph_flags(flags)
    return _translate_quantization_object(flags)


def _api_key_from_foreign_variable() -> str | None:
    """Honours vLLM's and FastDeploy's variables, so that a server which they protected does not start without a key."""
    if os.environ.get("PDCTL_API_KEY") or os.environ.get("PDCTL_API_KEYS_FILE"):
        return None
    if "," in os.environ.get("FD_API_KEY", ""):
        raise UserError(f"FD_API_KEY has several keys; {_SEVERAL_KEYS_HINT}")
    key = os.environ.get("VLLM_API_KEY") or os.environ.get("FD_API_KEY")
    if key and not is_blank(key):
        return key
    refuse_blank_variable("VLLM_API_KEY")
    refuse_blank_variable("FD_API_KEY")
    return None


def _parse_command_line(arguments: list[str], known: KnownFlags) -> Iterator[tuple[str, Any]]:
    remaining = deque(arguments)
    name = ""  # The flag that was read last.
    has_model = False
    while remaining:
        word = remaining.popleft()
        if not word.startswith("-"):
            if has_model:
                raise _extra_word_error(name)
            if name == "api-key":
                yield _FLAG_BEFORE_MODEL, name
            name = "model"
            has_model = True
            yield name, word
            continue
        word = re.sub(r"^-O=?(?=\d)", "--optimization-level=", word)  # vLLM allows -O3.
        spelling, equals, value = word.partition("=")
        spelling, dot, member = spelling.partition(".")  # vLLM allows --flag.member for one member of a JSON value.
        name, is_negated = _resolve_name(spelling, known, source="`pdctl serve`")
        if known[name]:
            is_on = _parse_bool(name, value) if equals else True
            yield name, not is_on if is_negated else is_on
            continue
        if not equals:
            value = pop_value(remaining, f"--{name}")
        if name in _FLAGS_OF_SEVERAL_WORDS and not equals and not dot:
            yield name, [value, *pop_further_words(remaining)]
            continue
        if name == "model":
            if has_model:
                raise UserError("the model is given twice, or a flag before --model has a value too many")
            has_model = True
        # A blank --config is refused too, because the file that was meant may hold the API key.
        if is_blank(value) and (name in _NEVER_BLANK or name == "config"):
            raise UserError(f"--{name} must not be empty")
        yield name, dotted_member(member, value) if dot else value


def _extra_word_error(flag_name: str) -> UserError:
    """The message leaves the word out, since it may be a second API key."""
    return UserError(f"there is a word too many after --{flag_name}, which takes one value at most")


def _parse_file(path: str, known: KnownFlags) -> Iterator[tuple[str, Any]]:
    from pdserve.common.yaml_file import read_yaml

    content = read_yaml(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must have a line for each flag, such as 'max-model-len: 8192'")
    seen = set()
    for key, value in content.items():
        spelling, dot, member = str(key).partition(".")
        name, is_negated = _resolve_name(spelling, known, source=path)
        if (name, member) in seen or name == "config":
            raise UserError(f"{path} gives --{name} a second time")
        seen.add((name, member))
        if name in _NEVER_BLANK and is_blank(value):
            raise UserError(f"{path} leaves {name} blank; give it a value in quotes, or remove the line to go without")
        is_switch = known[name]
        if dot and not is_switch:
            yield name, dotted_member(member, value)
        elif value is None:
            continue
        elif is_switch:
            is_on = _parse_bool(name, value)
            yield name, not is_on if is_negated else is_on
        else:
            yield name, value


def _resolve_name(spelling: str, known: KnownFlags, *, source: str) -> tuple[str, bool]:
    """Returns the flag's name, and whether `spelling` is its --no- form."""
    name = spelling.lstrip("-").replace("_", "-")
    name = FLAG_ALIASES.get(name, name)
    if name in known:
        return name, False
    switch = name.removeprefix("no-")
    if known.get(switch):
        return switch, True
    from difflib import get_close_matches

    similar = get_close_matches(name, known, n=1, cutoff=0.85)
    hint = f"; did you mean --{similar[0]}?" if similar else ""
    raise UserError(printable(f"{source}: {spelling} is not a flag that pdserve knows{hint}"))


def _parse_bool(name: str, value: object) -> bool:
    text = str(value).lower()
    if text in ("true", "yes", "on", "1"):
        return True
    if text in ("false", "no", "off", "0"):
        return False
    raise UserError(f"{name} must be true or false, not {value!r}")


def _translate_graph_flags(flags: Flags) -> Flags:
    """Turns FastDeploy's `use_cudagraph`, which is a flag and also a member of a JSON flag, into --enforce-eager."""
    config = parse_object(_GRAPH_CONFIG, flags.pop(_GRAPH_CONFIG, {}))
    from_flag = flags.pop("use-cudagraph", None)
    use_graphs = config.pop("use_cudagraph", from_flag)
    if config:
        warn(f"--{_GRAPH_CONFIG}: ignoring {', '.join(map(str, config))}: the backend chooses its kernels and graphs")
    if use_graphs is None:
        return flags
    return {"enforce-eager": not _parse_bool("use_cudagraph", use_graphs)} | flags


def _translate_quantization_object(flags: Flags) -> Flags:
    """Turns FastDeploy's object form of --quantization into our --quantization and --kv-cache-dtype."""
    given = flags.get("quantization", "")
    is_object = isinstance(given, dict) or str(given).lstrip().startswith("{")
    if not is_object:
        return flags
    del flags["quantization"]
    config = {name: value for name, value in parse_object("quantization", given).items() if value}
    kv_dtype = config.pop("kv_cache_quant_type", None)
    scheme = config.pop("quantization", "mix_quant")  # With mix_quant, each kind of layer names its own scheme.
    dense_scheme = config.pop("dense_quant_type", None if scheme == "mix_quant" else scheme)
    moe_scheme = config.pop("moe_quant_type", dense_scheme)
    if moe_scheme != dense_scheme or scheme not in ("mix_quant", dense_scheme):
        raise UserError("--quantization takes one scheme for all layers, so its *_quant_type members must agree")
    if config:
        raise UserError(printable(f"--quantization has members that are not supported: {', '.join(map(str, config))}"))
    translated = {}
    if dense_scheme:
        translated["quantization"] = dense_scheme
    if kv_dtype:
        translated["kv-cache-dtype"] = kv_dtype
    return translated | flags


def _warn_or_refuse(name: str, value: object) -> None:
    """Handles a flag that only vLLM or FastDeploy has."""
    foreign = FOREIGN_FLAGS[name]
    if str(value).lower() in foreign.accepted_values:
        return
    if foreign.is_refused:
        raise UserError(f"--{name} is not supported: {foreign.reason}")
    spelling = f"--no-{name}" if value is False else f"--{name}"
    warn(f"ignoring {spelling}: {foreign.reason}")


def _translate_value(name: str, value: object) -> str | None:
    """Returns the text to give one of our own flags, or None to leave the flag out."""
    if name == "allowed-origins" and isinstance(value, list):
        value = ",".join(map(str, value)) or "[]"
    if name == _MEDIA_DOMAINS and isinstance(value, list):
        value = ",".join(map(str, value))
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if name in JSON_FLAGS and isinstance(value, dict):
        value = object_json(name, value)
    if not isinstance(value, str):
        raise UserError(f"--{name} takes one plain value")
    if name in _TOKEN_COUNT_FLAGS and re.fullmatch(r"\d+(\.\d+)?[kKmM]", value):
        return str(int(Decimal(value[:-1]) * _SUFFIX_MULTIPLIERS[value[-1]]))
    return VALUE_ALIASES.get(name, {}).get(value, value)
