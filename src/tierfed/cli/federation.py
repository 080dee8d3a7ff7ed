"""Commands that make and run a federation."""

import contextlib
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import click

from tierfed.cli.logs import LOGS
from tierfed.core.errors import InputError
from tierfed.core.spans import seconds_in
from tierfed.report.wording import printable

FEDERATION = click.option(
    "--federation",
    metavar="DIR",
    default="federation",
    envvar="TIERFED_FEDERATION",
    show_default=True,
    help="The folder that `tierfed init` made. An operator needs only a copy of its `operator` folder.",
)
_ADDRESS = click.option(
    "--address", metavar="URL", help="What others dial, such as https://fl.example.org:8443."
)
_DATABASE = click.option(
    "--database",
    metavar="URL",
    help="postgresql://USER:PASSWORD@HOST/NAME, or set TIERFED_DATABASE. By default, SQLite in its folder.",
)
_BLOBS = click.option(
    "--blobs",
    metavar="URL",
    help="s3://BUCKET/PREFIX, for models and uploads, or set TIERFED_BLOBS. By default, its folder.",
)
_KEYS = click.option(
    "--keys",
    metavar="FILE",
    help="Run with no folder, on what `tierfed keys` printed. Or set TIERFED_KEYS or TIERFED_KEYS_FILE.",
)
_MOVE = click.option(
    "--move", is_flag=True, help="First move what its folder holds to --database and --blobs."
)
_HOME = click.option(
    "--home", metavar="DIR", help="Where the edge keeps its key and state. By default, named after the code."
)


def _listening(usual: int) -> Callable[[Any], Any]:
    host = click.option(
        "--host", default="127.0.0.1", show_default=True, help="0.0.0.0 serves other machines."
    )
    port = click.option(
        "--port",
        type=click.IntRange(0, 65535),
        help=f"By default the last one used, or that of the address, or {usual}. 0 takes a free one.",
    )
    return lambda command: host(port(_ADDRESS(_DATABASE(_BLOBS(_KEYS(_MOVE(command)))))))


def _resolved(where: dict[str, Any]) -> dict[str, Any]:
    """Secrets may come from the environment, which the process list does not show."""
    from tierfed.deploy.storage.urls import Stores
    from tierfed.deploy.trust.secret import keys_if_given

    return (
        where | vars(Stores.given(where["database"], where["blobs"])) | {"keys": keys_if_given(where["keys"])}
    )


def _serve(server: Any, what: str, host: str) -> None:
    if host == "127.0.0.1" and urlsplit(server.address).hostname not in (host, "localhost"):
        click.echo(
            f"Warning: it listens on loopback only, so {server.address} reaches it only through a proxy on this "
            "machine. To serve that address itself, add --host 0.0.0.0.",
            err=True,
        )
    with contextlib.suppress(KeyboardInterrupt):
        server.run(lambda: click.echo(f"{printable(what)} is listening at {server.address}"))


@click.command()
@click.argument("folder", metavar="[DIR]", default="federation")
@_ADDRESS
@_DATABASE
@_BLOBS
@click.option(
    "--new-operator", is_flag=True, help="In an existing federation, replace a lost or stolen operator's key."
)
def init(
    folder: str, address: str | None, database: str | None, blobs: str | None, new_operator: bool
) -> None:
    """Make a federation: its root key, the cloud's certificate and an operator's keys."""
    from tierfed.deploy.members import founding
    from tierfed.deploy.storage.urls import Stores

    stores = Stores.given(database, blobs)
    if new_operator:
        if address:
            raise InputError("To change the address of a federation, run `tierfed cloud --address URL`.")
        founding.replace_operator(folder, stores)
        click.echo(f"Revoked the operator's key, and put a new one in {printable(folder)}/operator.")
        return
    founding.init(folder, address, stores)
    click.echo(f"Made a federation in {printable(folder)}. Keep it private, and back it up.")
    click.echo("Start it with `tierfed cloud`, and get a code for each device with `tierfed invite`.")


@click.command()
@click.option("--edge", is_flag=True, help="Invite an edge, not a device.")
@click.option("--name", help="What to call it. With --count, NAME-1, NAME-2 and so on.")
@click.option("--count", type=int, default=1, show_default=True, help="How many codes to print, one a line.")
@click.option("--expires", metavar="TIME", default="24h", show_default=True, help="Such as 30m, 12h or 7d.")
@FEDERATION
def invite(edge: bool, name: str | None, count: int, expires: str, federation: str) -> None:
    """Print a code that lets one device or edge join."""
    from tierfed.deploy.members.operator import Operator
    from tierfed.protocol.credentials import Code

    seconds = seconds_in(expires, "--expires", needs_unit=True)
    with Operator(federation) as operator:
        codes = operator.invite(edge=edge, name=name, count=count, expires=seconds)
    click.echo("\n".join(codes))
    command = "tierfed edge CODE" if edge else "tierfed device CODE DATA"
    click.echo(f"A code works once, within {expires}. Send it privately. The site runs: {command}", err=True)
    click.echo(f"It will dial the cloud at {Code.parse(codes[0]).address}", err=True)


@click.command()
@click.argument("name")
@FEDERATION
def revoke(name: str, federation: str) -> None:
    """Shut out a device or an edge, or withdraw its invitation."""
    from tierfed.deploy.members.operator import Operator

    with Operator(federation) as operator:
        operator.revoke(name)
    click.echo(f"Revoked {name}.")


@click.command()
@_listening(8443)
@FEDERATION
@LOGS
def cloud(federation: str, **where: Any) -> None:
    """Run the cloud. It also serves as an edge."""
    from tierfed.deploy.jobs.servers import cloud_server
    from tierfed.report.live.cloud import ROUTES as PAGE

    server = cloud_server(federation, extensions=[PAGE], **_resolved(where))
    _serve(server, "The cloud", where["host"])


@click.command()
@click.argument("code", required=False, envvar="TIERFED_CODE")
@_listening(8444)
@click.option("--position", metavar="LAT,LON", help="Where it is, so that nearby devices come to it.")
@_HOME
@LOGS
def edge(code: str | None, home: str | None, **where: Any) -> None:
    """Run an edge, with a code from `tierfed invite --edge`. The same command starts it again."""
    from tierfed.deploy.jobs.servers import edge_server

    server = edge_server(home, code, **_resolved(where))
    _serve(server, f"Edge {server.name}", where["host"])


@click.command()
@click.argument("code", required=False, envvar="TIERFED_CODE")
@_HOME
@FEDERATION
def keys(code: str | None, home: str | None, federation: str) -> None:
    """Print the cloud's keys as one line, for a secret. With an edge's code, enrol it and print its keys."""
    from tierfed.deploy.members.enrolment import enrol, home_of
    from tierfed.deploy.members.founding import cloud_folder
    from tierfed.deploy.trust.secret import pack
    from tierfed.protocol.credentials import Role

    if code or home:
        click.echo(pack(enrol(home_of(home, code), code, Role.EDGE).folder))
        click.echo("Whoever has this line can act as the edge. Keep it in a secret.", err=True)
    else:
        click.echo(pack(cloud_folder(federation)))
        click.echo("This line holds the federation's root key. Keep it in a secret.", err=True)


COMMANDS = [init, invite, revoke, cloud, edge, keys]
