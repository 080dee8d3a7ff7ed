"""Rewrites the parts of the manual that come from the code. A test fails if they are out of date."""

import re
from pathlib import Path

from tierfed.cli.flags import metavar
from tierfed.core.combinations import REFUSALS, refusals
from tierfed.core.job import METHODS, Job
from tierfed.core.policy import Policy
from tierfed.data.collect.settings import Settings

AGGREGATIONS = ("plain", "masked", "paillier")
PRIVACY = {"none": {}, "record": {"epsilon": 3}, "device": {"epsilon": 3, "privacy_unit": "device"}}


ENGINES = ("local", "processes", "ray")


def cells(engine):
    """The options of each cell of the table."""
    return [
        {"method": method, "aggregation": aggregation, "engine": engine} | privacy
        for method in METHODS
        for aggregation in AGGREGATIONS
        for privacy in PRIVACY.values()
    ]


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def options(model):
    rows = [
        [
            f"`{name}`",
            metavar(field),
            "" if field.default in (None, ()) else f"`{field.default}`",
            field.description,
        ]
        for name, field in model.model_fields.items()
    ]
    return table(["Option", "Values", "Default", "Meaning"], rows)


def combinations():
    def allowed(method, aggregation):
        jobs = {unit: Job(method=method, aggregation=aggregation, **more) for unit, more in PRIVACY.items()}
        return ", ".join(unit for unit, job in jobs.items() if not refusals(job)) or "refused"

    def engines(method):
        return ", ".join(
            e for e in ENGINES if any(not refusals(Job(**c)) for c in cells(e) if c["method"] == method)
        )

    rows = [[f"`{m}`", *(allowed(m, a) for a in AGGREGATIONS), engines(m)] for m in METHODS]
    return table(["Method", *(f"`{a}`" for a in AGGREGATIONS), "Engines"], rows)


BLOCKS = {
    "options": lambda: options(Job),
    "policy": lambda: options(Policy),
    "collect": lambda: options(Settings),
    "combinations": combinations,
    "refusals": lambda: table(
        ["Refused", "Because", "Instead"], [[r.what, r.why, r.way_out] for r in REFUSALS]
    ),
}


def regenerated(text):
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{BLOCKS[found[2]]()}\n{found[3]}", text, flags=re.S)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text(encoding="utf-8")), encoding="utf-8")
