"""Plays a curious edge at a job's cut, and trains the model briefly under each defence to see what it buys."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.compression import through_int8
from tierfed.core.errors import InputError
from tierfed.core.job import Job
from tierfed.core.marking import Marking, in_detail
from tierfed.core.metrics import Classes
from tierfed.core.seeds import Purpose, derive
from tierfed.core.sums import Traffic
from tierfed.core.work import Recipe
from tierfed.data.fleet import Shards
from tierfed.data.schema import Schema
from tierfed.learn.audit import cut as techniques
from tierfed.learn.audit.inversion import Inapplicable
from tierfed.learn.audit.likeness import Judge, Rows, is_picture, verdict
from tierfed.learn.inference import TorchPredictor
from tierfed.learn.network import Network
from tierfed.learn.scoring import tally_rows
from tierfed.learn.setting import Setting
from tierfed.learn.split.choosing import (
    cutter_for,
    example_rows,
    fixed_forward,
    last_cut,
    settle_clip,
    settle_cuts,
)
from tierfed.learn.split.cutting import Part
from tierfed.learn.split.vertical import divided
from tierfed.learn.step import Objective
from tierfed.privacy import activations
from tierfed.privacy.activations import Forward, Release
from tierfed.privacy.budget import Budget
from tierfed.protocol.tiers import learning_rate
from tierfed.simulate.audit import RANKS, flat, usable, with_outside
from tierfed.simulate.split.team import Team

_DECORRELATION, _EPSILONS = 1.0, (100, 8)
_ROWS, _KNOWN, _EXAMPLES, _TURNS, _BATCH = 64, 1000, 4, 10, 64
# Effort is counted in operations. No clock is read, so an audit repeats on any machine, but for its noise.
_TRAINING_WORK, _SEARCH_WORK, _MOST_VALUES = 5e10, 2e10, 4_000_000
_STEPS, _SEARCH_STEPS, _MOST_EPOCHS = (20, 2000), (30, 200), 30
_NO_DEFENCE = dict.fromkeys(("epsilon", "clip", "decorrelation", "back_cut", "in_flight")) | {
    "compress": "none"
}


class CuriousEdge:
    """The edge knows the model and has rows like the devices': half of `outside`. The rest are decoys."""

    def __init__(
        self,
        start: Network,
        objective: Objective,
        schema: Schema,
        train: Shards,
        outside: Shards | None,
        *,
        job: Job,
        taken: Collection[str],
        columns: Sequence[Ids],
    ) -> None:
        self._network, self._objective, self._schema = start, objective, schema
        self._rng, self._columns, self.notes = np.random.default_rng(job.seed), columns, list[str]()
        self._example = example_rows(schema, train)
        self._cutter = cutter_for(job, start, self._example)
        self._resting = cutter_for(job, start, self._example, training=False)
        train, self._outside = with_outside(train, outside, self.notes)
        # Of the cuts that devices took, the shallowest reveals most.
        if (cut := next((cut for cut in self._cutter.cuts if cut.name in taken), None)) is None:
            raise Inapplicable("no device cut the model")
        self._job, widest = job.model_copy(update={"cut": cut.name}), max(self._example[0].size, cut.width)
        most = int(np.clip(_MOST_VALUES // widest, _ROWS, 2 * _KNOWN))
        others = usable(self._outside, self._rng.permutation(self._outside.rows)[:most])
        pool = usable(train, self._rng.permutation(train.rows)[: 20 * most])
        if len(others) < 8 or len(pool) < 8:
            raise Inapplicable("there are too few rows to tell a reconstruction from a guess")
        self._train = replace(train, rows=pool).pooled()
        self._known, self._labelled, self._targets = others[::2], pool[: most // 2], pool[:_ROWS]
        self._judge = Judge(flat(self._outside, others), pictures=is_picture(train.x.shape[1:]))

    def as_trained(
        self, weights: Floats, cost: Release | None, shown: Callable[[int, dict[str, Floats]], Any]
    ) -> dict[str, Any]:
        """What the job's own defences leave of the rows, under its final model, with examples."""
        inputs, found = self._inputs(self._job, weights, cost)
        guesses, _ = self._judge.guesses(flat(self._train, self._targets[:_EXAMPLES]), 1)
        examples = [
            shown(int(row), {"rebuilt": rebuilt, "guess": guess})
            for row, rebuilt, guess in zip(self._targets, found, guesses, strict=False)
        ]
        labels = self._labels(self._job, weights, cost)
        return {"cut": self._job.cut, "inputs": inputs, "labels": labels, "examples": examples}

    def trials(self, rare: int) -> Iterator[dict[str, Any]]:
        """The same for each defence by itself, with the scores that it leaves the model."""
        for name, job in self._defences():
            cost = Budget.of(job).with_release(job, []).release if job.unit else None
            weights = self._trained(job, cost)
            yield {
                "defence": name,
                "cut": job.cut,
                "inputs": self._inputs(job, weights, cost)[0],
                "labels": self._labels(job, weights, cost),
                "metrics": self._scores(weights, rare),
            }

    def _defences(self) -> Iterator[tuple[str, Job]]:
        vertical, deepest = self._job.method == "vertical", self._cutter.cuts[-1].name
        method = "vertical" if vertical else "split"
        plain = self._job.model_copy(update=_NO_DEFENCE | {"method": method})
        changes: dict[str, dict[str, Any]] = {
            "none": {},
            "int8": {"compress": "int8"},
            "decorrelation": {"decorrelation": _DECORRELATION},
            "labels kept": {"back_cut": last_cut(self._cutter)},
        }
        if not vertical:
            changes |= {"deepest cut": {"cut": deepest}} if deepest != plain.cut else {}
            noise = {"cut": deepest, "privacy_unit": "record", "delta": 1e-5}
            changes |= {f"epsilon {epsilon}": noise | {"epsilon": epsilon} for epsilon in _EPSILONS}
        for name, change in changes.items():
            try:
                job = settle_cuts(plain.model_copy(update=change), self._cutter)
                if job.unit:
                    activations.check_labels(self._schema, self._train.y)
                    front = self._front(job, self._network.read())
                    job = settle_clip(job, front, self._schema, self._example.dtype)
            except InputError as reason:
                self.notes.append(f"The defence '{name}' was not tried. {reason}")
            else:
                if not (job.unit and self._network.has_batch_norm):
                    yield name, job

    def _trained(self, job: Job, cost: Release | None) -> Floats:
        """A short training on one device, the same for every defence."""
        assert job.cut
        weights, shards = self._network.read(), self._train
        steps = np.clip(_TRAINING_WORK / self._cutter.uncut.flops / _BATCH, *_STEPS)
        epochs = min(steps * _BATCH / len(shards.rows), _MOST_EPOCHS) / _TURNS
        if cost and job.clip:
            x, y = activations.release(
                self._front(job, weights), shards, shards.rows, self._schema, job.clip, cost
            )
            shards = Shards(x, y, np.arange(len(y)), np.array([0, len(y)]))
        pace = {"lr": 0.001 if ":" in job.model else 0.005, "schedule": "cosine"}
        job = job.model_copy(update=pace | {"rounds": _TURNS, "edge_rounds": 1})
        setting = Setting(self._network, self._objective, shards, Recipe(job.seed, _BATCH, "adam"))
        team = Team(job, setting, self._cutter, str(job.cut), Traffic(), self._columns)
        for turn in range(_TURNS):
            key = derive(job.seed, Purpose.TRAINING, turn)
            weights, _ = team.train(weights, shards, 0, key, epochs, learning_rate(job, turn), None)
        return np.nan_to_num(weights)

    def _scores(self, weights: Floats, rare: int) -> dict[str, float]:
        predictor, outside = TorchPredictor(self._network, self._objective).load(weights), self._outside
        rule = predictor.rule(self._schema, outside.x[self._known], outside.y[self._known])
        rule = replace(rule, rare=rare) if isinstance(rule, Classes) and rule.count == 2 else rule
        marking = Marking(in_detail(rule, private=False))
        rows = outside.rows[:: len(outside.rows) // (20 * len(self._known)) + 1]
        return marking.read(tally_rows(predictor, marking, outside, rows)).metrics

    def _parts(self, job: Job) -> list[Part]:
        return self._resting.parts(*filter(None, [job.cut, job.back_cut]))

    def _front(self, job: Job, weights: Floats) -> Forward:
        if not self._columns:
            front = self._parts(job)[0]
            return fixed_forward(front, weights[front.places])
        columns = [own for own in self._columns if len(own)]
        fronts = [fixed_forward(p, weights[p.places]) for p in divided(self._resting, str(job.cut), columns)]
        return lambda x: np.hstack([front(x[:, own]) for front, own in zip(fronts, columns, strict=True)])

    def _sent(self, job: Job, weights: Floats, cost: Release | None, x: Array) -> Floats:
        """The activations as the edge gets them. Nothing leaves this process, so no budget is spent."""
        front = self._front(job, weights)
        found = np.nan_to_num(front(x))
        if cost and job.clip:
            centre, _ = activations.usual_activations(front, self._schema, x.dtype)
            found = activations.noised_activations(found, centre, job.clip, cost.activations)
        return through_int8(found) if job.compress == "int8" else found

    def _inputs(self, job: Job, weights: Floats, cost: Release | None) -> tuple[dict[str, Any], Floats]:
        public, targets = self._outside.x[self._known], flat(self._train, self._targets)
        known, seen = (self._sent(job, weights, cost, x) for x in (public, self._train.x[self._targets]))
        tried = {"regression": techniques.regressed(known, public.reshape(len(public), -1), seen)}
        if public.dtype.kind != "f" and not seen.shape[1] % public[0].size:
            tried["look-up"] = techniques.looked_up(known, public, seen)
        if not self._columns and public.dtype.kind == "f":
            front, work = (
                self._parts(job)[0],
                next(cut.flops for cut in self._cutter.cuts if cut.name == job.cut),
            )
            steps = int(np.clip(_SEARCH_WORK / work / len(seen), *_SEARCH_STEPS))
            tried["search"] = techniques.searched(
                front, weights[front.places], seen, tried["regression"], public, steps
            )
        scored = [
            (self._judged(targets, found) | {"technique": name}, found) for name, found in tried.items()
        ]
        return min(scored, key=lambda each: (RANKS.index(each[0]["verdict"]), each[0]["error"]))

    def _judged(self, targets: Rows, found: Floats) -> dict[str, Any]:
        """The edge knows which activations are whose, so each row has one candidate."""
        judge, errors, controls = self._judge, [], []
        for at, candidate in enumerate(np.nan_to_num(found)[:, None]):
            errors.append(judge.errors(targets[at : at + 1], candidate)[1])
            controls.append(judge.errors(judge.decoys(targets[at : at + 1], self._rng), candidate)[1])
        return verdict(np.concatenate(errors), np.concatenate(controls))

    def _labels(self, job: Job, weights: Floats, cost: Release | None) -> dict[str, Any]:
        """The share of each class that the edge gets right, averaged; or for numbers, of their variance."""
        y = self._train.y[self._labelled]
        if job.back_cut:
            how, found = "from gradients", self._from_gradients(job, weights)
        elif cost:
            real = np.ones(len(y), bool)
            how, found = (
                "sent with noise",
                activations.noised_labels(y, real, self._schema.outputs, cost.labels),
            )
        else:
            how, found = "sent", y
        if y.dtype.kind == "f" or y.ndim > 1:
            fitted = techniques.regressed(
                *(np.reshape(a, (len(y), -1)).astype(float) for a in (found, y, found))
            )
            share = 1 - np.square(fitted - y.reshape(len(y), -1)).mean() / (y.var(axis=0).mean() + 1e-30)
            return {"how": how, "recovered": float(np.clip(share, 0, 1)), "chance": 0.0}
        shares = [np.mean(found[y == kind] == kind) for kind in np.unique(y)]
        return {"how": how, "recovered": float(np.mean(shares)), "chance": 1 / len(shares)}

    def _from_gradients(self, job: Job, weights: Floats) -> Array:
        """A gradient's direction gives the class away (Li et al. 2022). The edge learns how on its own rows."""
        *before, head = self._parts(job)

        def seen(shards: Shards, rows: Ids) -> Floats:
            values = shards.x[rows]
            for part in before:
                values = fixed_forward(part, weights[part.places])(values)
            slopes = techniques.head_gradients(
                head, weights[head.places], self._objective, values, shards.y[rows]
            )
            slopes = through_int8(slopes) if job.compress == "int8" else slopes
            if shards.y.dtype.kind == "f":
                slopes = np.hstack([slopes, values])
            else:
                slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-30
            slopes[~np.isfinite(slopes)] = 0
            return slopes

        y, known, sent = (
            self._outside.y[self._known],
            seen(self._outside, self._known),
            seen(self._train, self._labelled),
        )
        if y.dtype.kind == "f" or y.ndim > 1:
            return techniques.regressed(known, y.reshape(len(y), -1).astype(float), sent)
        nearest: Array = y[(sent @ known.T).argmax(axis=1)]
        return nearest
