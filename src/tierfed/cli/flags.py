"""Flags made from an options model, so that a flag, a TOML key and a keyword are one thing."""

from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from tierfed.core.data_options import Options

_METAVARS = {int: "N", float: "X"}


def _kind(field: FieldInfo) -> Any:
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        return next(option for option in get_args(kind) if option is not NoneType)
    return kind


def _flag(name: str, field: FieldInfo) -> click.Option:
    flag, kind, text = "--" + name.replace("_", "-"), _kind(field), field.description
    if field.default not in (None, (), 0, "auto", "none"):
        text = f"{text} [default: {field.default}]"
    if kind is bool:
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else _METAVARS.get(kind, "TEXT")
    # Values stay text: the model parses and checks them, with the same messages as for a file.
    if get_origin(kind) is tuple:
        return click.Option([flag], metavar="A,B", help=text, multiple=True, callback=_joined)
    return click.Option([flag], metavar=metavar, help=text)


def _joined(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


def flags_of(
    model: type[Options], *, without: tuple[str, ...] = ()
) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        command.params += [
            _flag(name, field) for name, field in model.model_fields.items() if name not in without
        ]
        return command

    return add
