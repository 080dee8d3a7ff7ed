"""Flags made from an options model, so that a flag, a TOML key and a keyword are one thing."""

from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from tierfed.core.data_options import Options

_METAVARS = {int: "N", float: "X", bool: "true|false"}
_TEXTS = {
    **dict.fromkeys(("label", "id_column", "time_column", "subject_column"), "COLUMN"),
    **dict.fromkeys(("cut", "back_cut"), "LAYER"),
    **dict.fromkeys(("out", "tensorboard", "predict"), "DIR"),
    **dict.fromkeys(("mqtt", "opcua", "mlflow"), "URL"),
    "test": "DATA",
    "init_from": "RUN",
    "store": "FILE",
}


def _kind(field: FieldInfo) -> Any:
    kind = field.annotation
    if get_origin(kind) in (Union, UnionType):
        return next(option for option in get_args(kind) if option is not NoneType)
    return kind


def metavar(field: FieldInfo) -> str:
    kind = _kind(field)
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return "A,B" if get_origin(kind) is tuple else _METAVARS.get(kind, "TEXT")


def _flag(name: str, field: FieldInfo, text: str | None) -> click.Option:
    flag, kind = "--" + name.replace("_", "-"), _kind(field)
    if field.default not in (None, (), 0, "auto", "none"):
        text = f"{text} [default: {field.default}]"
    if kind is bool:
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
    # Values stay text: the model parses and checks them, with the same messages as for a file.
    repeats = get_origin(kind) is tuple
    shown = _TEXTS.get(name) or metavar(field)
    return click.Option(
        [flag], metavar=shown, help=text, multiple=repeats, callback=_joined if repeats else None
    )


def _joined(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


def flags_of(
    model: type[Options], *, without: tuple[str, ...] = (), **helps: str
) -> Callable[[click.Command], click.Command]:
    """`helps` describe the options that mean something else to this command."""

    def add(command: click.Command) -> click.Command:
        command.params += [
            _flag(name, field, helps.get(name, field.description))
            for name, field in model.model_fields.items()
            if name not in without
        ]
        return command

    return add
