"""A model's cuts as a person reads them in a terminal."""

from typing import Any

from tierfed.report import terminal
from tierfed.report.wording import size


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if part >= whole / 1000 else "<0.1%"


def inspection(found: dict[str, Any]) -> None:
    terminal.inspection(found)
    if "cuts" not in found:
        return
    if not found["cuts"]:
        terminal.say(found["why_no_cut"])
        return
    whole, plan = found["uncut"], found["cuts_for"]
    head = f", and again after {plan['back_cut']!r}" if plan["back_cut"] else ""
    terminal.say(f"What a device does if {plan['model']} is cut{head}, in batches of {plan['batch_size']:,}:")
    terminal.table(
        ["Cut", "Weights", "FLOPs a row", "Share", "Memory", "Sent a row", "Sent a turn"],
        (
            [
                (cut["name"] or "(no cut)") + " *" * (cut["name"] is not None and cut["name"] == plan["cut"]),
                f"{cut['weights']:,}",
                f"{cut['flops_per_row']:,}",
                _share(cut["flops_per_row"], whole["flops_per_row"]),
                *(size(cut[key]) for key in ("memory_bytes", "bytes_per_row", "bytes_per_turn")),
            ]
            for cut in (*found["cuts"], whole)
        ),
        numeric=True,
    )
    chosen = "* is the cut that a split method would take. " * (plan["cut"] not in (None, "auto"))
    terminal.say(
        f"{chosen}Memory is for tensors alone. A turn is {plan['rows_per_turn']:,} rows, and the device "
        "receives as much as it sends."
    )
