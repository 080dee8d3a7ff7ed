"""Plays a job's first turn again, as a curious server would see it, and tries to rebuild the rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tierfed.core.arrays import Floats, Ids
from tierfed.core.compression import through_int8
from tierfed.core.job import Job
from tierfed.core.skew import logit_shifts
from tierfed.core.work import Assignment, PrivateSteps, Recipe
from tierfed.data.fleet import Shards
from tierfed.learn.audit.inversion import Inapplicable, Inverter, Sight
from tierfed.learn.audit.likeness import Judge, Rows, classes_of, is_picture, verdict
from tierfed.learn.executors import choose_executor
from tierfed.learn.network import Network
from tierfed.learn.setting import Setting
from tierfed.learn.step import Objective
from tierfed.privacy.accounting import shared_noise
from tierfed.privacy.masks import threshold
from tierfed.privacy.noise import clip_rows, noised
from tierfed.protocol.questions import groups_for

FEWEST_ROWS = 16
RANKS = ("recovered", "traces", "none found")
_FEW = 4
_EXAMPLES = 6
_MOST_SUMMED = 64
_MOST_VALUES = 4_000_000  # In the rows that are scored, and in those that they are compared with.
# Effort is counted in multiply-adds of forward passes. No clock is read, so an audit repeats on any machine.
_TRAINING_WORK, _MATCHING_WORK, _LEAST_ROW_WORK = 5e10, 5e9, 2e5
_STEPS = (40, 250)


@dataclass(frozen=True)
class Scene:
    """Devices that each train once. A server sees each alone, or sums of `summed` of them."""

    name: str
    shards: Shards
    watched: int  # The first so many devices' rows are scored.
    summed: int
    real: bool = False


@dataclass(frozen=True)
class Attempt:
    scores: dict[str, Any]
    found: Floats  # The closest candidate to each scored row.
    errors: Floats


def usable(shards: Shards, rows: Ids) -> Ids:
    finite = [np.isfinite(values[rows]).reshape(len(rows), -1).all(axis=1) for values in (shards.x, shards.y)]
    kept: Ids = rows[finite[0] & finite[1]]
    return kept


def flat(shards: Shards, rows: Ids) -> Rows:
    return Rows(shards.x[rows].reshape(len(rows), -1).astype(np.float64), classes_of(shards.y[rows]))


def with_outside(train: Shards, outside: Shards | None, notes: list[str]) -> tuple[Shards, Shards]:
    """Rows to train on, and rows that no device trains on."""
    if outside is not None and len(outside.rows) >= FEWEST_ROWS:
        return train, outside
    notes.append("A quarter of the training rows stood in as decoys, and were in no update.")
    kept = replace(train, rows=np.delete(train.rows, np.s_[3::4]), offsets=train.offsets - train.offsets // 4)
    return kept, replace(train, rows=train.rows[3::4])


def smallest_group(job: Job, train: Shards) -> Ids:
    """The devices in a round's smallest sum, or all if none is hidden, from the one with the fewest rows."""
    devices = np.arange(len(train)) if job.unit else np.flatnonzero(train.sizes)
    by_rows = np.where(train.sizes, train.sizes, train.sizes.max() + 1)
    cohort = devices[np.argsort(by_rows[devices], kind="stable")][: job.buffer_size or job.devices_per_round]
    if job.protection == "plain":
        return cohort[: np.count_nonzero(train.sizes)]
    groups = groups_for(job, cohort, cohort * job.edges // len(train), statistics=False)
    group = min((g.devices for g in groups), key=lambda own: (not train.sizes[own].any(), len(own)))
    return group[np.argsort(by_rows[group], kind="stable")]


class CuriousServer:
    """`outside` has rows that no device trains on. Without it, some training rows are set aside as such."""

    def __init__(
        self,
        job: Job,
        network: Network,
        objective: Objective,
        train: Shards,
        outside: Shards | None,
        *,
        classes: int,
        noise: float | None,
    ) -> None:
        self._job, self._network, self._objective, self._noise = job, network, objective, noise
        self._rng = np.random.default_rng(job.seed)
        self._most = int(np.clip(_MOST_VALUES // np.prod(train.x.shape[1:]), 64, 8192))
        self._rows_a_device = len(train.rows) / len(train)
        self._counts, self.notes = None, list[str]()
        if job.skew_correction and classes > 1:
            self._counts = np.bincount(train.y[train.rows], minlength=classes).astype(np.float64)
        train, outside = with_outside(train, outside, self.notes)
        self._train, self._group = train, smallest_group(job, train)
        rows = usable(outside, self._rng.permutation(outside.rows)[: self._most])
        if len(rows) < 4:
            raise Inapplicable("there are too few rows to tell a reconstruction from a guess")
        self._judge = Judge(flat(outside, rows), pictures=is_picture(train.x.shape[1:]))
        self._inverter = Inverter(network, objective, outside.x[rows[::2]])
        self._work = max(self._inverter.work, _LEAST_ROW_WORK)
        self._sought = int(np.clip(_MATCHING_WORK / self._work / 120, _FEW, 64))

    @property
    def protected(self) -> bool:
        return bool(self._job.protection != "plain" or self._job.unit or self._job.compress == "int8")

    def scenes(self) -> list[Scene]:
        job, train = self._job, self._train
        fewest = {"plain": 1, "paillier": job.min_group, "masked": self._survivors}[job.protection]
        watched = int(np.clip(self._sought // 2 // _FEW, 1, 4)) * _FEW
        pool = usable(train, self._rng.permutation(train.rows)[: self._most])
        scenes = []
        for name, rows in (("one row", 1), ("few rows", _FEW)):
            devices = -(-watched // rows // fewest) * fewest
            shards = replace(
                train, rows=np.resize(pool, devices * rows), offsets=np.arange(devices + 1) * rows
            )
            scenes.append(Scene(name, shards, watched // rows, fewest))
        return [*scenes, self._real_scene(watched)]

    def _real_scene(self, enough: int) -> Scene:
        """Watches the smallest devices until they have `enough` rows between them."""
        job, train, group = self._job, self._train, self._group[:_MOST_SUMMED]
        assert job.local_epochs
        sizes = train.sizes[group]
        watched = min(int(np.searchsorted(sizes.cumsum(), enough)) + 1, int(np.count_nonzero(sizes)))
        hidden = job.protection != "plain"
        if hidden and len(group) < len(self._group):
            self.notes.append(
                f"To save time, the real turn summed {len(group)} of {len(self._group):,} devices."
            )
        held = [train.of(device) for device in group[: None if hidden else watched].tolist()]
        if (share := _TRAINING_WORK / (self._work * job.local_epochs * sum(map(len, held)))) < 1:
            held = [self._rng.permutation(rows)[: int(np.ceil(share * len(rows)))] for rows in held]
            self.notes.append(f"To save time, the real turn used {share:.1%} of its devices' rows.")
        shards = replace(train, rows=np.concatenate(held), offsets=np.cumsum([0, *map(len, held)]))
        return Scene("real", shards, watched, len(held) if hidden else 1, real=True)

    def study(self, scene: Scene, shown: Callable[[int, dict[str, Floats]], Any]) -> dict[str, Any]:
        """Scores for each view. `shown(row, likenesses)` makes an example of one row."""
        shards = scene.shards
        rows = shards.rows[: shards.offsets[scene.watched]][: self._most]
        finite = np.isin(rows, usable(shards, rows))
        rows, owners = rows[finite], np.repeat(np.arange(len(shards)), shards.sizes)[: len(rows)][finite]
        if not len(rows):
            raise Inapplicable("a device has no row of finite numbers")
        targets, attempts = flat(shards, rows), {}
        for view in ("unprotected", "protected")[: 1 + self.protected]:
            summed = scene.summed if view == "protected" else 1
            sight, in_each = self._sight(scene, summed, protected=view == "protected")
            best = self._best_attempt(sight, targets, owners // summed)
            attempts[view] = replace(best, scores=best.scores | {"devices": summed, "rows": in_each})

        # Picking the closest of many would show likenesses that are only luck, unless rows were recovered.
        hits = [a.errors for a in attempts.values() if scene.real and a.scores["verdict"] == "recovered"]
        places = (np.argsort(np.min(hits, axis=0)) if hits else np.arange(len(rows)))[:_EXAMPLES]
        guesses, _ = self._judge.guesses(targets[places], attempts["unprotected"].scores["candidates"])
        examples = [
            shown(int(rows[at]), {view: a.found[at] for view, a in attempts.items()} | {"guess": guess})
            for at, guess in zip(places, guesses, strict=True)
        ]
        views = {view: attempt.scores for view, attempt in attempts.items()}
        return {"name": scene.name, "views": views, "examples": examples}

    @property
    def _survivors(self) -> int:
        return threshold(len(self._group), self._job.min_group)

    def _best_attempt(self, sight: Sight, targets: Rows, updates: Ids) -> Attempt:
        """`updates` says which update each target was in."""
        steps = int(np.clip(_MATCHING_WORK / self._work / np.prod(sight.labels.shape[:3]), *_STEPS))
        techniques: dict[str, Callable[[], Floats]] = {
            "first layer": lambda: self._inverter.analytic(sight),
            "gradient matching": lambda: self._inverter.matching(sight, steps),
        }
        attempts, reasons = [], []
        for name, technique in techniques.items():
            try:
                candidates = np.nan_to_num(technique()).clip(-1e30, 1e30)
            except Inapplicable as reason:
                reasons.append(str(reason))
                continue
            attempts.append(
                self._scored(name, candidates.reshape(*candidates.shape[:2], -1), targets, updates)
            )
            if attempts[-1].errors.max() < 0.05:
                break
        if not attempts:
            raise Inapplicable(", and ".join(reasons))
        return min(attempts, key=lambda a: (RANKS.index(a.scores["verdict"]), a.scores["error"]))

    def _scored(self, technique: str, candidates: Floats, targets: Rows, updates: Ids) -> Attempt:
        found, errors, controls = np.empty_like(targets.x), np.empty(len(updates)), []
        for update, own in enumerate(candidates):
            if (inside := updates == update).any():
                found[inside], errors[inside] = self._judge.errors(targets[inside], own)
                controls.append(self._judge.errors(self._judge.decoys(targets[inside], self._rng), own)[1])
        scores = verdict(errors, np.concatenate(controls))
        return Attempt(scores | {"technique": technique, "candidates": candidates.shape[1]}, found, errors)

    def _sight(self, scene: Scene, summed: int, *, protected: bool) -> tuple[Sight, int]:
        """What the server sees of the watched devices, and how many rows are behind each update."""
        job, shards = self._job, scene.shards
        assert job.lr
        updates, shifts = -(-scene.watched // summed), self._shifts(shards)
        weights = (np.ones(len(shards)) if job.unit else shards.sizes)[: updates * summed].reshape(
            updates, summed
        )
        shares, start = (weights / weights.sum(axis=1, keepdims=True)).ravel(), self._network.read()
        means = np.zeros((updates, len(start)), start.dtype)
        for device, sent in enumerate(self._sent(scene, updates * summed, shifts, protected=protected)):
            means[device // summed] += shares[device] * sent
        gradients = -means / job.lr - (0 if scene.real else job.weight_decay or 0) * start

        # The search follows one step on each device, or else one on a sample of all the rows in the sum.
        firsts, held = (
            shards.offsets[: updates * summed : summed],
            np.diff(shards.offsets[::summed])[:updates],
        )
        rows = int(shards.sizes[0])
        if (shards.sizes == rows).all() and (not scene.real or held[0] <= self._sought):
            parts = min(summed, self._sought // rows)
            places = (firsts[:, None] + np.arange(parts * rows)).reshape(updates, parts, rows)
        else:
            rows = min(int(held.max()), self._sought)
            places = (firsts[:, None] + np.arange(rows) * held[:, None] // rows)[:, None]
        clip = None
        if protected and job.clip and job.optimizer == "sgd":
            clip = job.clip if job.unit == "record" else job.clip / job.lr
            places = places.reshape(updates, -1, 1) if job.unit == "record" and not scene.real else places
        sight = Sight(
            gradients[:, : self._network.trainable],
            shards.y[shards.rows[places]],
            None if shifts is None else shifts[np.searchsorted(shards.offsets, places, "right") - 1],
            signed=job.optimizer == "adam",
            clip=clip,
        )
        return sight, int(held[0])

    def _shifts(self, shards: Shards) -> Floats | None:
        if self._counts is None:
            return None
        own = [np.bincount(shards.y[shards.of(d)], minlength=len(self._counts)) for d in range(len(shards))]
        return logit_shifts(np.array(own, np.float64), self._counts)

    def _sent(self, scene: Scene, count: int, shifts: Floats | None, *, protected: bool) -> Iterator[Floats]:
        """The first `count` devices' updates. Nothing leaves this process, so no budget is spent."""
        job, network = self._job, self._network
        assert job.batch_size and job.local_epochs and job.optimizer and job.lr
        batch, epochs = (
            (job.batch_size, job.local_epochs) if scene.real else (int(scene.shards.sizes[0]), 1.0)
        )
        private = None
        if protected and job.unit == "record":
            assert job.clip and self._noise
            rows = self._rows_a_device if scene.real else batch
            rate = min(batch / rows, 1.0)
            private = PrivateSteps(rate, max(round(epochs / rate), 1), job.clip, self._noise, rate * rows)
        pull = job.mu if job.method == "fedprox" else 0.0
        recipe = Recipe(
            job.seed, batch, job.optimizer, job.momentum or 0, job.weight_decay or 0, pull, private
        )
        executor = choose_executor(Setting(network, self._objective, scene.shards, recipe, shifts), "eager")
        devices = np.arange(count)
        assignment = Assignment(devices, network.read()[None], devices * 0, 0, epochs, job.lr)
        noise = self._noise
        if noise and job.protection == "masked" and job.unit == "device":
            noise = shared_noise(noise, survivors=self._survivors, colluders=job.colluders)
        for trained in executor.train(assignment):
            sent = np.nan_to_num(trained.updates, posinf=0, neginf=0)
            if protected and job.unit == "device":
                assert job.clip and noise
                sent = noised(clip_rows(sent, job.clip), noise * job.clip)
            yield from through_int8(sent) if protected and job.compress == "int8" else sent
