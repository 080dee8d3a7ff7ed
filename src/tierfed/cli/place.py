"""Commands for task placement. Each imports what it needs when it runs, so that help is instant."""

import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from tierfed.cli.flags import flags_of
from tierfed.cli.output import JSON, fresh_folder, reporting
from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.core.policy import Policy
from tierfed.placement.options import AssignOptions, HistoryOptions, ReplayOptions, ServeOptions, TrainOptions
from tierfed.report.wording import printable

_MODEL = click.option(
    "--model", metavar="RUN", help="A run of `place train`. Without one, the rule is least-used."
)


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


@click.group()
def place() -> None:
    """Place tasks on hosts, with a model that centres train together."""


@flags_of(TrainOptions)
@place.command()
@click.argument("history", nargs=-1)
@click.option("--public", metavar="TRACE", help="Public data to pre-train on.")
@click.option("--init-from", metavar="RUN", help="An earlier run to go on from, with new history.")
@click.option(
    "--federation", metavar="DIR", help="Train in the field, with the centres that run `place join`."
)
@click.option("--out", metavar="DIR", help="The run's folder: a new one in runs/.")
@click.option("--resume", is_flag=True, help="Go on with the same command's stopped run.")
@JSON
def train(history: tuple[str, ...], out: str | None, as_json: bool, **options: Any) -> None:
    """Train a model: on public data, then over centres under Paillier, then for each centre.

    Each HISTORY is a centre, and a lone one is split. It is a folder or archive with tables named hosts, tasks
    and usage, or a Bitbrains or Alibaba trace.
    """
    from tierfed import placement
    from tierfed.placement.showing import show_training
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar(lines=0) as listen:
            model = placement.train(history, out=out or fresh_folder("placement"), on_event=listen, **options)
        show(model.summary, show_training)


@flags_of(HistoryOptions)
@flags_of(Policy)
@place.command()
@click.argument("code")
@click.argument("history")
@click.option("--policy", metavar="FILE.toml", help="The policy's options, in a file. A flag overrides it.")
@click.option("--position", metavar="LAT,LON", help="Where the centre is.")
@click.option("--edge", metavar="NAME", help="The edge to try first, in place of the nearest.")
@click.option("--home", metavar="DIR", help="Where it keeps its key and its personal model.")
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="Stop after this many jobs.")
def join(code: str, history: str, **options: Any) -> None:
    """Take part in a federation's placement jobs with this centre's history.

    CODE is from `tierfed invite`. Without --allow or --policy, it allows Paillier sums and masked ones.
    """
    from tierfed import placement

    placement.join(code, history, say=lambda text: click.echo(printable(text)), **options)


@flags_of(ReplayOptions)
@place.command()
@click.argument("trace", nargs=-1, required=True)
@click.option(
    "--model", metavar="RUN", help="A run of `place train`. Without one, it first trains on other tasks."
)
@click.option("--out", metavar="DIR", help="Where the report goes: a new folder in runs/.")
@JSON
def replay(trace: tuple[str, ...], out: str | None, as_json: bool, **options: Any) -> None:
    """Compare the model with the usual rules, on a simulated cluster.

    TRACE is a folder or archive with Bitbrains files, Alibaba's two files, or tables named hosts, tasks and
    usage. The files may also be named one by one.
    """
    from tierfed import placement
    from tierfed.placement.showing import show_replay
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar(lines=0) as listen:
            result = placement.replay(
                list(trace), out=out or fresh_folder("replay"), on_event=listen, **options
            )
        show(result.summary, show_replay)


@flags_of(AssignOptions)
@place.command()
@click.argument("hosts")
@click.argument("tasks")
@_MODEL
@click.option("--out", metavar="FILE", help="The CSV file to write, in place of standard output.")
@click.option(
    "--hosts-out", metavar="FILE", help="Also write HOSTS with these tasks counted, for the next call."
)
@JSON
def assign(
    hosts: str, tasks: str, out: str | None, hosts_out: str | None, as_json: bool, **options: Any
) -> None:
    """Write a CSV with a host for each task, or the reason why it fits nowhere."""
    from tierfed.core.runs import replacing
    from tierfed.data.write import CsvWriter
    from tierfed.placement import Assignment, Placer

    def write(columns: dict[str, Any], path: str | None) -> None:
        if path is None:
            return CsvWriter(sys.stdout).write(columns)
        with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            return CsvWriter(file).write(columns)

    paths = [Path(path).resolve() for path in (hosts, tasks, out, hosts_out) if path]
    if any(paths.count(path) > 1 for path in paths[2:]):
        raise InputError("An output would overwrite an input or the other output. Choose another file.")
    with reporting(as_json) as show:
        placer = Placer(hosts, on_event=lambda event: _say(getattr(event, "text", "")), **options)
        rows = placer.assign(tasks)
        columns = {field.name: [getattr(row, field.name) for row in rows] for field in fields(Assignment)}
        if hosts_out:
            write(placer.hosts(), hosts_out)
        if out:
            write(columns, out)
        if unplaced := [row for row in rows if row.host is None]:
            _say(
                f"{len(unplaced):,} of {len(rows):,} tasks fit nowhere. For {unplaced[0].task}, {unplaced[0].reason}."
            )
        result = {"assignments": [asdict(row) for row in rows] if as_json else [], "unplaced": len(unplaced)}
        show(
            result,
            lambda _: _say(f"Wrote {len(rows):,} assignments to {out}.") if out else write(columns, None),
        )


@flags_of(ServeOptions, without=tuple(ReadOptions.model_fields))
@place.command()
@_MODEL
def serve(**options: Any) -> None:
    """Run a kube-scheduler extender. Without fresh metrics it says so, and ranks by least-allocated."""
    from tierfed import placement

    placement.serve(say=_say, **options)


@place.command()
@click.option("--name", help="The host's name, as the scheduler knows it: this machine's.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8471, show_default=True, help="The port to listen on.")
def meter(name: str | None, host: str, port: int) -> None:
    """Let Prometheus scrape this machine's use, where there is no node_exporter."""
    from tierfed.placement.serving import serve_meter

    serve_meter(name, host, port, _say)


COMMANDS: list[click.Command] = [place]
