"""Listeners that show a run as it goes. They write to standard error, which leaves output for results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tierfed.core.events import Event, Listener, Notice, RoundEnded, Started
from tierfed.report import wording


def log_notices(event: Event) -> None:
    if isinstance(event, Notice):
        logging.getLogger("tierfed").warning("%s", event.text)


def _standing(record: dict[str, Any]) -> str:
    metrics = record.get("metrics", {})
    shown = {name: metrics[name] for name in ("accuracy", "f1", "roc_auc", "rmse") if name in metrics}
    shown = shown or {name: record[name] for name in ("loss",) if name in record}
    return "  ".join(f"{name} {wording.score(name, value)}" for name, value in shown.items())


@contextmanager
def progress_bar(lines: int = 5) -> Iterator[Listener]:
    """A bar in a terminal. Elsewhere, such as in a log, a few `lines` over the run."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = bars.Progress(
        *columns,
        bars.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
    task, rounds = bar.add_task("reading the data", total=None), 1

    def listen(event: Event) -> None:
        nonlocal rounds
        match event:
            case Notice(text):
                console.print(wording.printable(text), style="yellow" if text.startswith("Warning") else None)
            case Started(description, rounds, done):
                console.print(f"Training {description}" + (f", from round {done + 1}" if done else ""))
                bar.reset(task, total=rounds, completed=done, description="")
            case RoundEnded(record):
                bar.update(task, completed=record["round"], description=_standing(record) or None)
                if lines and not console.is_terminal and record["round"] % -(-rounds // lines) == 0:
                    console.print(f"Round {record['round']}/{rounds}  {_standing(record)}".rstrip())

    with bar:
        yield listen
