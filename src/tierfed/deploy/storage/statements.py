"""Statements that SQLite and PostgreSQL spell alike, and that SQLAlchemy offers only for each by itself."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql import ClauseElement, SyntaxExtension
from sqlalchemy.sql.visitors import InternalTraversal


class _OnConflict(SyntaxExtension, ClauseElement):
    _traverse_internals = [("action", InternalTraversal.dp_string)]  # noqa: RUF012

    def __init__(self, action: str) -> None:
        self.action = action

    def apply_to_insert(self, insert_stmt: sa.Insert) -> None:
        insert_stmt.apply_syntax_extension_point(self.append_replacing_same_type, "post_values")


@compiles(_OnConflict)
def _spell(clause: _OnConflict, *_: Any, **__: Any) -> str:
    return f"ON CONFLICT {clause.action}"


def upsert(table: sa.Table, *, rising: str | None = None) -> sa.Insert:
    """An insert that replaces the row with the same primary key, unless its column `rising` would fall."""
    keys = ", ".join(f'"{column.name}"' for column in table.primary_key)
    others = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    unless = f' WHERE excluded."{rising}" >= "{table.name}"."{rising}"' if rising else ""
    return table.insert().ext(_OnConflict(f"({keys}) DO UPDATE SET {others}{unless}"))


def insert_once(table: sa.Table) -> sa.Insert:
    """An insert that leaves an existing row as it is, and then has a `rowcount` of 0."""
    return table.insert().ext(_OnConflict("DO NOTHING"))
