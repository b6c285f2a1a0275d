"""Makes a command's flags and environment variables from the settings classes among its parameters."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from pdserve.common.errors import UserError
from pdserve.common.settings import GUARDS, Settings, flag, is_blank

Command = Callable[..., None]


def variable(name: str) -> str:
    return f"PDCTL_{name.upper()}"


def refuse_blank_variable(name: str) -> None:
    if name in os.environ and is_blank(os.environ[name]):
        raise UserError(f"{name} is set but blank; give it a value, or unset it to go without")


def with_settings(*, without: Collection[str] = (), aliases: Mapping[str, str] = {}) -> Callable[[Command], Command]:
    """Replaces each parameter whose type is a `Settings` class by an option for each of its fields."""

    def decorate(command: Command) -> Command:
        parameters = []
        groups = {}
        for name, parameter in inspect.signature(command).parameters.items():
            kind = parameter.annotation
            if isinstance(kind, type) and issubclass(kind, Settings):
                declared = [field for field in fields(kind) if field.name not in without]
                groups[name] = (kind, [field.name for field in declared])
                parameters += [_option(field, aliases.get(field.name)) for field in declared]
            else:
                parameters.append(parameter)

        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, value in values.items():
                if name in GUARDS and is_blank(value):  # Typer takes an empty variable for an unset one.
                    refuse_blank_variable(variable(name))
            settings = {name: kind(**{key: values.pop(key) for key in keys}) for name, (kind, keys) in groups.items()}
            command(**values, **settings)

        return set_parameters(run, parameters)

    return decorate


def set_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Typer makes a command's options from its signature."""
    by_keyword = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _option(field: Field[Any], alias: str | None) -> inspect.Parameter:
    name = flag(field.name)
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if field.type is bool else name,
        *([alias] if alias else []),
        help=field.metadata["help"],
        hidden=field.metadata["internal"],
        metavar="|".join(field.metadata["choices"]) or None,
        envvar=variable(field.name),
    )
    annotation = Annotated[field.type, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
