"""Commands that gather readings at a device, and keep a model current."""

from collections import Counter
from typing import Any

import click

from tierfed.cli.federation import FEDERATION
from tierfed.cli.flags import flags_of
from tierfed.cli.helping import JOB_SECTIONS, in_sections
from tierfed.cli.jobs import FIELD_FLAGS, SCHEMA
from tierfed.cli.output import JSON, reporting
from tierfed.core.data_options import ReadOptions
from tierfed.data.collect.settings import Layout, Settings
from tierfed.report.wording import printable

_SECTIONS = {
    "Rows": list(Layout.model_fields),
    "MQTT": ["topics", "time_keys", "timezone", *(name for name in Settings.model_fields if "mqtt" in name)],
    "OPC UA": ["nodes", *(name for name in Settings.model_fields if "opcua" in name)],
    "Predictions": ["predict", "standing", "publish", "alarm", "alarm_above", "alarm_below", "alarm_after"],
}


@flags_of(Settings)
@click.command(cls=in_sections(_SECTIONS))
@click.argument("settings", required=False, metavar="[SETTINGS.toml]")
@click.option("--seconds", type=click.FloatRange(0), metavar="X", help="Stop after this long.")
@JSON
def collect(settings: str | None, as_json: bool, **options: Any) -> None:
    """Gather readings from MQTT and OPC UA into a store.

    The store is DATA for device, train and inspect. With --predict, the device's model scores each new reading.
    A flag overrides the file.
    """
    from tierfed.api.collecting import collect as gather
    from tierfed.data.collect.intake import in_words

    with reporting(as_json) as show:
        counts = gather(settings, say=lambda text: click.echo(printable(text), err=True), **options)
        show(counts, lambda _: click.echo(f"Readings: {in_words(Counter(counts))}."))


@flags_of(ReadOptions)
@click.command()
@click.argument("store")
@click.argument("labels", metavar="TABLE | LABEL")
@click.option("--at", metavar="TIME", help="LABEL's time, in ISO 8601. It is UTC unless it states a zone.")
@click.option("--until", metavar="TIME", help="The end of the span that starts at --at.")
@click.option("--machine", metavar="NAME", help="The machine that it is for: all.")
def label(store: str, labels: str, **options: Any) -> None:
    """Label collected readings afterwards.

    TABLE has the columns time and the label's, and perhaps until and machine. A later label replaces an earlier.
    """
    from tierfed.api.collecting import label as add
    from tierfed.data.words import counted

    click.echo(f"Added {counted(add(store, labels, **options), 'label')}.")


def _versions(result: dict[str, Any]) -> None:
    for entry in result["versions"]:
        standing = "in use" if entry["version"] == result["in_use"] else "replaced"
        click.echo(f"v{entry['version']}  {standing if entry['accepted'] else 'rejected':8}  {entry['why']}")


@FIELD_FLAGS
@click.command(cls=in_sections(JOB_SECTIONS))
@click.argument("sample", nargs=-1, metavar="[SAMPLE | JOB.toml]")
@SCHEMA
@click.option(
    "--out", metavar="DIR", required=True, help="The folder of its versions. Its name names the job."
)
@click.option("--every", metavar="TIME", default="1h", show_default=True, help="Such as 90s, 15m, 6h or 1d.")
@click.option("--versions", type=click.IntRange(1), metavar="N", help="Stop once there are this many.")
@click.option("--total-epsilon", type=float, metavar="X", help="Stop before all versions together pass this.")
@FEDERATION
@JSON
def retrain(sample: tuple[str, ...], federation: str, as_json: bool, **options: Any) -> None:
    """Keep a model current, as the devices' data grows.

    Each version is a job that starts from the one in use, and replaces it unless its loss on held-out rows is
    worse. The same command goes on after a restart.
    """
    from tierfed.api.federation import Federation
    from tierfed.report.progress import progress_bar

    with reporting(as_json) as show:
        with progress_bar(lines=0) as listen:
            result = Federation(federation).retrain(sample or None, on_event=listen, **options)
        show(result, _versions)


COMMANDS: list[click.Command] = [collect, label, retrain]
