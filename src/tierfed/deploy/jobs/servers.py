"""The cloud and the edge, with all their routes. Servers and functions mount the same ones."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tierfed.deploy.jobs import edge_routes
from tierfed.deploy.members.cloud import Cloud
from tierfed.deploy.members.edge import Edge
from tierfed.deploy.net.routes import Extension
from tierfed.deploy.split import routes as split_routes
from tierfed.deploy.watching import routes as watching

if TYPE_CHECKING:
    from tierfed.deploy.net.server import Server


def edge_extensions(*, in_cloud: bool) -> list[Extension[Edge]]:
    return [edge_routes.ROUTES, split_routes.ROUTES, *([] if in_cloud else [watching.EDGE])]


def cloud_extensions() -> list[Extension[Cloud]]:
    from tierfed.deploy.jobs import cloud_routes  # An edge starts sooner without them.

    return [cloud_routes.ROUTES, watching.CLOUD]


def cloud_server(
    federation: str | os.PathLike[str],
    *where: Any,
    extensions: Sequence[Extension[Cloud]] = (),
    **options: Any,
) -> "Server":
    """As `serving.cloud_server`, with `extensions` besides the usual ones."""
    from tierfed.deploy.members import serving

    own: dict[str, Any] = {
        "extensions": [*cloud_extensions(), *extensions],
        "edge_extensions": edge_extensions(in_cloud=True),
    }
    return serving.cloud_server(federation, *where, **(own | options))


def edge_server(*where: Any, **options: Any) -> "Server":
    from tierfed.deploy.members import serving

    return serving.edge_server(*where, extensions=edge_extensions(in_cloud=False), **options)
