"""Scores models on rows that stay on their devices: each sends a tally, and only the sum is read."""

from dataclasses import replace

import numpy as np

from tierfed.core.anomalies import FALSE_ALARMS, Anomalies
from tierfed.core.arrays import Floats, Ids
from tierfed.core.job import Job
from tierfed.core.marking import Marking, Rule, in_detail
from tierfed.core.metrics import Classes, Scores
from tierfed.data.fleet import Fleet, Shards
from tierfed.learn.scoring import Predictor, tally_rows
from tierfed.privacy.budget import Question
from tierfed.simulate.channel import Channel

CURVE_POINTS = 100
_CURVE_ROWS = (2_000, 20_000)
_CURVE_VALUES = 2e8  # Input values that a whole learning curve may read.
_THRESHOLD_ROWS = 500_000


def _thinned(shards: Shards, most: int) -> Shards:
    """Evenly spaced rows, at most `most` in all."""
    stride = -(-len(shards.rows) // most) or 1
    return replace(shards, rows=shards.rows[::stride], offsets=-(-shards.offsets // stride))


class Examiner:
    def __init__(self, job: Job, fleet: Fleet, channel: Channel, predictor: Predictor, rule: Rule) -> None:
        if isinstance(rule, Anomalies):
            rule = replace(rule, false_alarms=job.false_alarms or FALSE_ALARMS)
        self._fleet, self._channel, self._predictor, self.rule = fleet, channel, predictor, rule
        self._private = channel.guard is not None
        # A user's model might mix rows, and then one record could change every answer in its batch.
        self._singly = job.unit == "record" and ":" in job.model
        self._points = min(job.rounds or 1, CURVE_POINTS)
        self._tested = fleet.test or fleet.holdout

    def progress(self, models: Floats) -> dict[str, float]:
        """Scores for the learning curve. Under differential privacy, devices' rows are scored only once."""
        if self._tested is None or (self._private and self._fleet.test is None):
            return {}
        rows = np.clip(_CURVE_VALUES / self._points / np.prod(self._tested.x.shape[1:]), *_CURVE_ROWS)
        return self._test(models, _thinned(self._tested, int(rows)), self.rule).metrics

    def validation_loss(self, weights: Floats) -> float | None:
        assert self._fleet.validation is not None
        return self._score(weights, self._fleet.validation, None).metrics.get("loss")

    def final(self, models: Floats) -> Scores:
        noisy = self._private and self._fleet.test is None
        if self._tested is None or (noisy and self.rule is None):
            return Scores({}, {}, {})
        return self._test(models, self._tested, in_detail(self.rule, private=noisy))

    def tune_threshold(self, models: Floats) -> None:
        """Choose where to call the rare class or an anomaly. Test rows never choose anything."""
        rule = in_detail(self.rule, private=self._private)
        assert isinstance(rule, Classes | Anomalies) and isinstance(self.rule, Classes | Anomalies)
        rows = self._fleet.train
        if not self._private:
            # An autoencoder rebuilds the rows that it trained on better than new ones.
            rows = _thinned((isinstance(rule, Anomalies) and self._fleet.validation) or rows, _THRESHOLD_ROWS)
        tally, noise = self._from_devices(models, rows, Marking(rule, with_loss=False), Question.THRESHOLD)
        self.rule = replace(self.rule, threshold=rule.best_threshold(tally[:-2], noise))

    def _score(self, models: Floats, shards: Shards, rule: Rule) -> Scores:
        """`models` is one vector, or a row for each device, which is then scored on its own rows."""
        marking = Marking(rule, with_loss=not self._private)
        return marking.read(*self._from_devices(models, shards, marking, Question.SCORES))

    def _test(self, models: Floats, shards: Shards, rule: Rule) -> Scores:
        """The user's own test data belongs to no device, so every model is scored on it directly."""
        if self._fleet.test is None:
            return self._score(models, shards, rule)
        marking, each = Marking(rule), models[self._channel.eligible] if models.ndim > 1 else models[None]
        tallies = [
            tally_rows(self._predictor.load(weights), marking, shards, shards.rows) for weights in each
        ]
        return marking.read(np.mean(tallies, axis=0))

    def _from_devices(
        self, models: Floats, shards: Shards, marking: Marking, question: Question
    ) -> tuple[Floats, float]:
        def tally(rows: Ids) -> Floats:
            return tally_rows(self._predictor, marking, shards, rows, singly=self._singly)

        def with_own_model(device: int) -> Floats:
            self._predictor.load(models[device])
            return tally(shards.of(device))

        if models.ndim > 1:
            return self._channel.gather(with_own_model), 0.0
        self._predictor.load(models)
        return self._channel.survey(shards, question).ask(
            tally, sensitivity=marking.sensitivity(shards.y.shape[1:])
        )
