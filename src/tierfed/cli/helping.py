"""Help in sections, with what most people need first, and hints for a command line that went wrong."""

import os
from collections.abc import Sequence

import click

from tierfed.core.data_options import ReadOptions
from tierfed.core.job import SIMULATED
from tierfed.core.other_names import our_name
from tierfed.core.policy import Policy
from tierfed.core.split_options import SplitOptions
from tierfed.core.watch_options import WATCHING

_COMMANDS = {
    "Train on this machine": "demo inspect train evaluate predict export",
    "Privacy": "audit budget",
    "Run a federation": "init cloud invite device edge submit status fetch cancel revoke trust keys",
    "Sensors": "collect label retrain",
    "Watch": "live prometheus track",
    "Task placement": "place",
}
_FIRST = "label ignore task devices model method rounds epsilon out"
_SECTIONS = {
    "Data": "negative categories test holdout validation partition image_size false_alarms seed",
    "Training": """init_from edges devices_per_round edge_rounds local_epochs batch_size optimizer lr momentum
        weight_decay schedule skew_correction server_lr server_momentum mu buffer_size personalize_epochs keep
        patience compress deadline interval quorum""",
    "Privacy": "aggregation min_group group_size key_bits delta privacy_unit clip colluders budget",
    "Lying devices": "robust robust_over robust_share norm_bound trust",
    "Split learning": " ".join(SplitOptions.model_fields),
    "Reading tables": " ".join(ReadOptions.model_fields),
    "Signals": """time_column subject_column window stride sample_rate channels holdout_by test_subjects annotator
        beat_classes""",
    "Simulated faults": " ".join([*SIMULATED, "slow_factor"]),
    "Where it runs": "engine ray_address executor accelerator",
    "Watching": " ".join(WATCHING),
}
JOB_SECTIONS = {heading: names.split() for heading, names in _SECTIONS.items()}
DEVICE_SECTIONS = {"Policy": list(Policy.model_fields), "Reading tables": list(ReadOptions.model_fields)}
_COLUMN_FLAGS = ("--label", "--ignore", "--categories", "--id-column", "--time-column", "--subject-column")


class Tierfed(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(10), self.commands[name].get_short_help_str(100)) for name in names.split()]
                )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args == ["help"]:
            click.echo(ctx.get_help())
            ctx.exit()
        return super().resolve_command(ctx, [*args[1:], "--help"] if args[0] == "help" else args)


def in_sections(sections: dict[str, list[str]]) -> type[click.Command]:
    """A kind of command. Options that are in no section are listed first, and a later section wins."""
    homes = {name: heading for heading, names in sections.items() for name in names}
    first = {name: place for place, name in enumerate(_FIRST.split())}

    class Sectioned(click.Command):
        def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Options", *sections)}
            for option in sorted(self.get_params(ctx), key=lambda one: first.get(one.name or "", len(first))):
                if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                    rows[homes.get(option.name or "", "Options")].append(row)
            for heading in filter(rows.get, rows):
                with formatter.section(heading):
                    formatter.write_dl(rows[heading], col_max=24)
            formatter.write_paragraph()
            formatter.write_text("What follows a last colon is what you get if you leave the option out.")

    return Sectioned


def with_our_name(error: click.NoSuchOption) -> click.NoSuchOption:
    """Where the word is another tool's name for an option, suggest that option and not those spelt like it."""
    known = [option.name or "" for option in error.ctx.command.params] if error.ctx else []
    if not (meant := our_name(error.option_name.lstrip("-"), known)):
        return error
    advice = f"No such option {error.option_name!r}. Did you mean '--{meant.replace('_', '-')}'?"
    return click.NoSuchOption(error.option_name, advice, ctx=error.ctx)


def unquoted(words: Sequence[str], complaint: str) -> str:
    """A hint if the second word of a column's name was taken for a file.

    >>> unquoted(["--label", "Machine", "failure"], "/data/failure does not exist.")
    ' A name with a space needs quotes: --label "Machine failure"'
    """
    for flag, one, two in zip(words, words[1:], words[2:], strict=False):
        if flag in _COLUMN_FLAGS and "." not in two and f"{os.sep}{two} does not exist" in os.sep + complaint:
            return f' A name with a space needs quotes: {flag} "{one} {two}"'
    return ""
