"""Reads a device's table in a short-lived process, since the table library never gives its 60 MB back."""

import os
import sys
from typing import IO, Any

from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError, TierfedError
from tierfed.data.fleet import Fleet, Shards
from tierfed.data.load import Loaded, load
from tierfed.data.schema import Schema
from tierfed.data.sources import Source, kind_of, path_of
from tierfed.learn.plans import pipe
from tierfed.learn.plans.sandbox import child

_ROLES = ("train", "validation", "holdout")


def load_apart(
    source: Source, options: DataOptions, *, private: bool = False, schema: Schema | None = None
) -> Loaded:
    """What `data.load.load` gives for one source. Anything but a table in a file is read in this process."""
    path = path_of(source)
    if path is None or kind_of(source) != "table":
        return load([source], options, private=private, schema=schema)
    request = {
        "path": os.fspath(path),
        "options": options.model_dump_json(
            include=options.model_fields_set & DataOptions.model_fields.keys()
        ),
        "private": private,
        "schema": schema and schema.model_dump_json(),
    }
    with child(__name__, os.environ) as process:
        assert process.stdin and process.stdout
        try:
            pipe.send(process.stdin, request, {})
            reply, layout = pipe.receive_header(process.stdout, limit=-1)
            arrays = pipe.receive_arrays(process.stdout, layout)
        except (EOFError, OSError) as error:
            raise TierfedError(f"Reading {source} ended abruptly, perhaps for lack of memory.") from error
        finally:
            process.kill()
    if "error" in reply:
        raise (InputError if reply["input"] else TierfedError)(reply["error"])
    shards: dict[str, Any] = {
        role: Shards(arrays["x"], arrays["y"], arrays[role], arrays[f"{role} offsets"])
        if role in arrays
        else None
        for role in _ROLES
    }
    fleet = Fleet(reply["names"], **shards, test=None)
    return Loaded(
        Schema.model_validate_json(reply["schema"]), fleet, reply["notices"], reply["fingerprints"].copy
    )


def _read(replies: IO[bytes], path: str, options: str, private: bool, schema: str | None) -> None:
    given = Schema.model_validate_json(schema) if schema else None
    try:
        loaded = load([path], DataOptions.model_validate_json(options), private=private, schema=given)
        fingerprints = loaded.fingerprints
    except TierfedError as error:
        pipe.send(replies, {"error": str(error), "input": isinstance(error, InputError)}, {})
        return
    fleet = loaded.fleet
    arrays: dict[str, Any] = {"x": fleet.train.x, "y": fleet.train.y}
    for role in _ROLES:
        if (shards := getattr(fleet, role)) is not None:
            arrays |= {role: shards.rows, f"{role} offsets": shards.offsets}
    reply = {"schema": loaded.schema.model_dump_json(), "names": fleet.names, "notices": loaded.notices}
    pipe.send(replies, reply | {"fingerprints": fingerprints}, arrays)


if __name__ == "__main__":
    _read(pipe.reply_stream(), **pipe.receive_header(sys.stdin.buffer, limit=-1)[0])
