"""Reads a device's table in a short-lived process, since the table library never gives its 60 MB back.

Anything but a table in a file is read in this process.
"""

import contextlib
import os
import sys
from typing import Any

from tierfed.core.data_options import DataOptions, ReadOptions
from tierfed.core.errors import InputError, TierfedError
from tierfed.data.identity import identities
from tierfed.data.load import Loaded, load
from tierfed.data.packing import packed_rows, unpacked_rows
from tierfed.data.schema import Schema
from tierfed.data.sources import Source, kind_of, path_of
from tierfed.learn.plans import pipe
from tierfed.learn.plans.sandbox import child

Answer = tuple[dict[str, Any], dict[str, Any]]  # What goes as JSON, and the arrays.


def load_apart(
    source: Source, options: DataOptions, *, private: bool = False, schema: Schema | None = None
) -> Loaded:
    """What `data.load.load` gives for one source, with `options` that make one device of it."""
    if not _is_table_file(source):
        return load([source], options, private=private, schema=schema)
    reply, arrays = _ask("load", source, options, private=private, schema=schema and schema.model_dump_json())
    fleet = unpacked_rows(arrays, reply["sizes"])
    return Loaded(
        Schema.model_validate_json(reply["schema"]), fleet, reply["notices"], reply["fingerprints"].copy
    )


def identity_apart(source: Source, options: ReadOptions) -> str:
    """What `data.identity.identities` gives for one source."""
    if not _is_table_file(source):
        return identities([source], options)[0]
    return str(_ask("identity", source, options)[0]["identity"])


def _is_table_file(source: Source) -> bool:
    return path_of(source) is not None and kind_of(source) == "table"


def _ask(do: str, source: Source, options: ReadOptions, **more: Any) -> Answer:
    chosen = options.model_dump_json(include=options.model_fields_set & DataOptions.model_fields.keys())
    with child(__name__, os.environ) as process:
        assert process.stdin and process.stdout
        try:
            pipe.send(process.stdin, {"do": do, "path": str(path_of(source)), "options": chosen, **more}, {})
            reply, layout = pipe.receive_header(process.stdout, limit=-1)
            arrays = pipe.receive_arrays(process.stdout, layout)
        except (EOFError, OSError) as error:
            raise TierfedError(f"Reading {source} ended abruptly, perhaps for lack of memory.") from error
        finally:
            process.kill()
    if "error" in reply:
        raise (InputError if reply["input"] else TierfedError)(reply["error"])
    return reply, arrays


def _answer(do: str, path: str, options: str, private: bool = False, schema: str | None = None) -> Answer:
    chosen = DataOptions.model_validate_json(options)
    if do == "identity":
        return {"identity": identities([path], chosen)[0]}, {}
    loaded = load(
        [path], chosen, private=private, schema=Schema.model_validate_json(schema) if schema else None
    )
    assert len(loaded.fleet.names) == 1
    arrays, sizes = packed_rows(loaded.fleet, 0)
    reply = {"schema": loaded.schema.model_dump_json(), "sizes": sizes, "notices": loaded.notices}
    return reply | {"fingerprints": loaded.fingerprints}, arrays


def _serve() -> None:
    replies = pipe.reply_stream()
    try:
        answer = _answer(**pipe.receive_header(sys.stdin.buffer, limit=-1)[0])
    except TierfedError as error:
        answer = {"error": str(error), "input": isinstance(error, InputError)}, {}
    pipe.send(replies, *answer)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # The device has gone.
        _serve()
