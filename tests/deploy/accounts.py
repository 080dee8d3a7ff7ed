"""Checks a finished job against what its devices were told, and against slow, obviously right training."""

import contextlib
import itertools
import sqlite3

import numpy as np
import torch
from reference import flat, with_weights

from tierfed.data.load import load
from tierfed.learn.starting import starting_point
from tierfed.privacy import accounting
from tierfed.privacy.accounting import Charge


def _thanked(rig):
    told = {name: rig.members[name].acknowledged for name in rig.data}
    assert all(len(set(rounds)) == len(rounds) for rounds in told.values()), "An update was accepted twice."
    return told


def _rows(briefing, path):
    reading = briefing.job.model_copy(update={"devices": 1})
    train = briefing.scaled(load([path], reading, schema=briefing.empty.schema))[1].train
    return torch.tensor(train.x[train.rows]), torch.tensor(train.y[train.rows]).long()


def _gradient(model, x, y):
    loss = torch.nn.functional.cross_entropy(model(x), y)
    return np.append(
        torch.cat([g.ravel() for g in torch.autograd.grad(loss, [*model.parameters()])]), loss.item()
    )


def check_model(rig, fetched):
    """Each round's loss tells which devices were counted, and they must give the model. Returns the thanks."""
    briefing, told = fetched.briefing, _thanked(rig)
    model = starting_point(briefing.job, briefing.schema, None, None)[2].module
    rows = {name: _rows(briefing, path) for name, path in rig.data.items()}
    assert [record["round"] for record in fetched.history] == [*range(1, len(fetched.history) + 1)]
    for record in fetched.history:
        owed = {name for name in told if record["round"] in told[name] and record["round"] not in rig.excused}
        assert len(owed) <= record["devices"], f"An acknowledged update was lost: {record}, {owed}"
        if not record["devices"]:
            continue
        found = {name: _gradient(model, *pair) for name, pair in rows.items()}
        means = [
            np.average([found[name] for name in names], 0, [len(rows[name][1]) for name in names])
            for names in itertools.combinations(rows, record["devices"])
            if owed <= set(names)
        ]
        mean = min(means, key=lambda mean: abs(mean[-1] - record["loss"]))
        assert abs(mean[-1] - record["loss"]) < 2e-6, f"No devices that include {owed} give {record}."
        model = with_weights(model, flat(model) - briefing.job.lr * mean[:-1])
    np.testing.assert_allclose(fetched.weights, flat(model), atol=1e-5)
    return sum(map(len, told.values()))


def paid(ledger):
    """Each device's charges, job by job."""
    charges = {}
    with contextlib.closing(sqlite3.connect(ledger)) as db:
        for job, device, *charge in db.execute("SELECT job, device, noise, rate, count FROM spent"):
            charges.setdefault((job, device), []).append(Charge(*charge))
    return charges


def uploads_in(charges, noise):
    """With one step a round, each upload counts once."""
    return sum(charge.count for charge in charges if charge.noise == noise)


def check_ledgers(rig, fetched):
    """Noise hides the model, so this counts: thanked <= counted <= paid for <= the job's epsilon."""
    job, upload, told, total = fetched.briefing.job, fetched.briefing.budget.upload, _thanked(rig), 0
    assert upload.count == 1
    for name, rounds in told.items():
        (own,) = [c for (id, _), c in paid(rig.members[name].home / "ledger.sqlite").items() if id == rig.job]
        assert len(rounds) <= uploads_in(own, upload.noise), f"{name} forgot what it had spent."
        assert accounting.epsilon(own, job.delta) <= job.epsilon
        total += uploads_in(own, upload.noise)
    for record in fetched.history:
        assert sum(record["round"] in rounds for rounds in told.values()) <= record["devices"] <= len(told)
    assert sum(record["devices"] for record in fetched.history) <= total
    return sum(map(len, told.values()))


def fingerprints(ledger):
    with contextlib.closing(sqlite3.connect(ledger)) as db:
        return {dataset for (dataset,) in db.execute("SELECT dataset FROM spent")}
