"""Makes a command's flags and environment variables from settings classes, and checks the values of flags."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from pdserve.common.errors import UserError
from pdserve.common.settings import GUARDS, Settings, flag, is_blank

Command = Callable[..., None]


def variable(name: str) -> str:
    """Returns the environment variable of a setting."""
    return f"PDCTL_{name.upper()}"


def with_settings(*, without: Collection[str] = (), aliases: Mapping[str, str] = {}) -> Callable[[Command], Command]:
    """Replaces each parameter whose type is a `Settings` class by an option for each of the class's fields."""

    def decorate(command: Command) -> Command:
        parameters = []
        settings_parameters: dict[str, tuple[type[Settings], list[Field[Any]]]] = {}
        for name, parameter in inspect.signature(command).parameters.items():
            annotation = parameter.annotation
            if isinstance(annotation, type) and issubclass(annotation, Settings):
                exposed = [field for field in fields(annotation) if field.name not in without]
                settings_parameters[name] = (annotation, exposed)
                parameters += [_option(field, aliases.get(field.name)) for field in exposed]
            else:
                parameters.append(parameter)

        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, value in values.items():
                # Typer treats an empty variable as an unset one, which would silently turn a guard off.
                if name in GUARDS and is_blank(value):
                    refuse_blank_variable(variable(name))
            settings = {}
            for name, (settings_class, exposed) in settings_parameters.items():
                settings[name] = settings_class(**{field.name: values.pop(field.name) for field in exposed})
            command(**values, **settings)

        return set_parameters(run, parameters)

    return decorate


def set_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Replaces a command's signature, from which Typer makes its options."""
    keyword_only = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _option(field: Field[Any], alias: str | None) -> inspect.Parameter:
    name = flag(field.name)
    spellings = [f"{name}/--no-{name.removeprefix('--')}" if field.type is bool else name]
    if alias:
        spellings.append(alias)
    option = typer.Option(
        *spellings,
        help=field.metadata["help"],
        hidden=field.metadata["internal"],
        metavar="|".join(field.metadata["choices"]) or None,
        envvar=variable(field.name),
    )
    annotation = Annotated[field.type, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def refuse_blank_variable(name: str) -> None:
    if name in os.environ and is_blank(os.environ[name]):
        raise UserError(f"{name} is set but blank; give it a value, or unset it to go without")


def require_positive(**flags: float | None) -> None:
    """Raises unless each flag is above 0. A flag that was not given is None, and passes."""
    for name, value in flags.items():
        if value is not None and not value > 0:  # `value <= 0` would let NaN pass.
            raise UserError(f"{flag(name)} must be above 0, not {value:g}")


def require_finite(**flags: float | None) -> None:
    """Raises unless each flag is finite. A flag that was not given is None, and passes."""
    for name, value in flags.items():
        if value is not None and not math.isfinite(value):
            raise UserError(f"{flag(name)} must be a finite number")


def refuse_if_given(reason: str, **flags: float | None) -> None:
    """Raises if any of the flags was given. The message is the flag followed by `reason`."""
    for name, value in flags.items():
        if value is not None:
            raise UserError(f"{flag(name)} {reason}")
