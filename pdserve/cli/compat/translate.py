"""Rewrites the arguments of `pdctl serve`, and its config file, as flags of our own."""

import os
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from typer.core import TyperCommand

from pdserve.cli.compat.objects import SPECULATION, as_json, as_object, one_member, overlay
from pdserve.cli.compat.table import FOREIGN, SYNONYMS, VALUES
from pdserve.cli.flags import refuse_blank_variable
from pdserve.cli.terminal import printable, warn
from pdserve.common.errors import UserError
from pdserve.common.settings import GUARDS, flag, is_blank

Flags = dict[str, Any]  # by name without dashes; a switch is a bool, and a value is text or a file's list or mapping

_GRAPHS = "graph-optimization-config"
_LISTS = ("api-key", "served-model-name")  # Elsewhere these take several words.
_GUARDS = {flag(name).removeprefix("--") for name in GUARDS} | {"ssl-ca-certs"}
_LIST_BEFORE_MODEL = "list before model"
_SEVERAL_KEYS = "put them in a file for --api-keys-file"
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SCALES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"--help", "-h"} & set(args):
            args = ["--help"]
        else:
            options = [each for each in self.params if each.opts[0].startswith("--")]
            args = translate(args, {each.opts[0][2:]: bool(each.secondary_opts) for each in options})
        return super().parse_args(ctx, args)


def translate(arguments: list[str], ours: Mapping[str, bool]) -> list[str]:
    """`ours` says of each of our own flags whether it is a switch."""
    known = {**{name: each.is_switch for name, each in FOREIGN.items()}, _GRAPHS: False, "use-cudagraph": True, **ours}
    flags = _with_kv_type(_with_graphs(_gathered(_from_command_line(arguments, known))))
    list_before_model = flags.pop(_LIST_BEFORE_MODEL, None)
    if path := flags.pop("config", None):
        in_file = _with_kv_type(_with_graphs(_gathered(_from_file(path, known))))
        if list_before_model and "model" in in_file:
            raise UserError(f"there is a word too many after --{list_before_model}, which takes one value at most")
        flags = in_file | {name: overlay(name, in_file.get(name), value) for name, value in flags.items()}
    if not flags.keys() & {"api-key", "api-keys-file"}:
        flags |= _foreign_key()
    if "seed" in flags and flags.get("load-format") != "dummy":
        warn("--seed is only for --load-format dummy; a request's own seed makes its sampling repeatable")
    if flags.get("tokenizer") == flags.get("model"):
        flags.pop("tokenizer", None)
    if flags.get("splitwise-role") in ("prefill", "decode"):  # as for `pdctl node`
        flags = {f"node-{name}" if name in ("host", "port") else name: value for name, value in flags.items()}
    translated = []
    for name, value in flags.items():
        if name not in ours:
            _judge(name, value)
        elif isinstance(value, bool):
            translated.append(f"--{name}" if value else f"--no-{name}")
        elif (text := _our_value(name, value)) is not None:
            translated.append(f"--{name}={text}")
    return translated


def _gathered(pairs: Iterator[tuple[str, Any]]) -> Flags:
    """Of a flag that is given again the last counts, but members of one JSON value add up."""
    flags: Flags = {}
    for name, value in pairs:
        if name == "api-key" and flags.get(name, value) != value:
            raise UserError(f"--api-key is given twice; {_SEVERAL_KEYS}")
        flags[name] = overlay(name, flags.get(name), value)
    return flags


def _foreign_key() -> Flags:
    """A server that a variable has guarded must not come up open."""
    if os.environ.get("PDCTL_API_KEY") or os.environ.get("PDCTL_API_KEYS_FILE"):
        return {}
    if "," in os.environ.get("FD_API_KEY", ""):
        raise UserError(f"FD_API_KEY has several keys; {_SEVERAL_KEYS}")
    key = os.environ.get("VLLM_API_KEY") or os.environ.get("FD_API_KEY")
    if key and not is_blank(key):
        return {"api-key": key}
    refuse_blank_variable("VLLM_API_KEY")
    refuse_blank_variable("FD_API_KEY")
    return {}


def _from_command_line(arguments: list[str], known: Mapping[str, bool]) -> Iterator[tuple[str, Any]]:
    rest = arguments[::-1]
    name = ""
    has_model = False
    while rest:
        word = rest.pop()
        if not word.startswith("-"):
            if has_model:  # The word is not shown, since it may be a second --api-key.
                raise UserError(f"there is a word too many after --{name}, which takes one value at most")
            if name in _LISTS:
                yield _LIST_BEFORE_MODEL, name
            name = "model"
            has_model = True
            yield name, word
            continue
        spelled, equals, value = re.sub(r"^-O=?(?=\d)", "--optimization-level=", word).partition("=")
        spelled, dot, member = spelled.partition(".")  # vLLM's way to give one member of a JSON value
        name, negated = _resolve(spelled, known, "`pdctl serve`")
        if known[name]:
            yield name, (_truth(name, value) if equals else True) != negated
            continue
        if not equals:
            if not rest or rest[-1].startswith("--"):
                raise UserError(f"--{name} needs a value")
            value = rest.pop()
        if name == "model" and has_model:
            raise UserError("the model is given twice, or a flag before --model has a value too many")
        if is_blank(value) and (name in _GUARDS or name == "config"):  # The file may be what has the key.
            raise UserError(f"--{name} must not be empty")
        has_model |= name == "model"
        yield name, one_member(member, value) if dot else value


def _from_file(path: str, known: Mapping[str, bool]) -> Iterator[tuple[str, Any]]:
    from pdserve.common.yaml_file import read_yaml

    content = read_yaml(path)
    seen = set()
    if not isinstance(content, dict):
        raise UserError(f"{path} must have a line for each flag, such as 'max-model-len: 8192'")
    for key, value in content.items():
        spelled, dot, member = str(key).partition(".")
        name, negated = _resolve(spelled, known, path)
        if (name, member) in seen or name == "config":
            raise UserError(f"{path} gives --{name} a second time")
        seen.add((name, member))
        if name in _GUARDS and is_blank(value):
            raise UserError(f"{path} leaves {name} blank; give it a value in quotes, or remove the line to go without")
        if dot and not known[name]:
            yield name, one_member(member, value)
        elif value is not None:
            yield name, _truth(name, value) != negated if known[name] else value


def _resolve(spelled: str, known: Mapping[str, bool], source: str) -> tuple[str, bool]:
    """Returns the flag's name, and whether this is its --no- form."""
    name = spelled.lstrip("-").replace("_", "-")
    name = SYNONYMS.get(name, name)
    if name in known:
        return name, False
    if known.get(name.removeprefix("no-")):
        return name.removeprefix("no-"), True
    from difflib import get_close_matches

    hint = "".join(f"; did you mean --{close}?" for close in get_close_matches(name, known, 1, 0.85))
    raise UserError(printable(f"{source}: {spelled} is not a flag that pdserve knows{hint}"))


def _truth(name: str, value: object) -> bool:
    if (truth := _TRUTHS.get(str(value).lower())) is None:
        raise UserError(f"{name} must be true or false, not {value!r}")
    return truth


def _with_graphs(flags: Flags) -> Flags:
    """FastDeploy has two ways to say the opposite of --enforce-eager."""
    config = as_object(_GRAPHS, flags.pop(_GRAPHS, {}))
    use_graphs = config.pop("use_cudagraph", flags.pop("use-cudagraph", None))
    if config:
        warn(f"--{_GRAPHS}: ignoring {', '.join(map(str, config))}: the backend chooses its kernels and graphs")
    return flags if use_graphs is None else {"enforce-eager": not _truth("use_cudagraph", use_graphs)} | flags


def _with_kv_type(flags: Flags) -> Flags:
    """FastDeploy's --quantization can be an object, which is where it has the type of KV."""
    value = flags.get("quantization", "")
    if not isinstance(value, dict) and not str(value).lstrip().startswith("{"):
        return flags
    config = {name: each for name, each in as_object("quantization", flags.pop("quantization")).items() if each}
    kv_type = config.pop("kv_cache_quant_type", None)
    scheme = config.pop("quantization", "mix_quant")
    dense = config.pop("dense_quant_type", None if scheme == "mix_quant" else scheme)
    if config.pop("moe_quant_type", dense) != dense or scheme not in ("mix_quant", dense):
        raise UserError("--quantization takes one scheme for all layers, so its *_quant_type members must agree")
    if config:
        raise UserError(printable(f"--quantization has members that are not supported: {', '.join(map(str, config))}"))
    return {name: each for name, each in (("quantization", dense), ("kv-cache-dtype", kv_type)) if each} | flags


def _judge(name: str, value: object) -> None:
    foreign = FOREIGN[name]
    if str(value).lower() in foreign.met:
        return
    if foreign.refused:
        raise UserError(f"--{name} is not supported: {foreign.reason}")
    warn(f"ignoring --{'no-' if value is False else ''}{name}: {foreign.reason}")


def _our_value(name: str, value: object) -> str | None:
    if name == "allowed-origins" and isinstance(value, list):
        value = ",".join(map(str, value)) or "[]"
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if name == SPECULATION and isinstance(value, dict):
        value = as_json(value)
    if not isinstance(value, str):
        raise UserError(f"--{name} takes one plain value")
    if name in ("max-model-len", "max-num-batched-tokens") and re.fullmatch(r"\d+(\.\d+)?[kKmM]", value):
        return str(int(Decimal(value[:-1]) * _SCALES[value[-1]]))
    return VALUES.get(name, {}).get(value, value)
