"""Feeds the round protocols with simulated arrivals, and keeps the simulated clock."""

from dataclasses import dataclass

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.job import Job
from tierfed.core.seeds import Purpose, generator
from tierfed.protocol.buffered import Buffer, damping
from tierfed.protocol.rounds import Turn, invite
from tierfed.simulate.conditions import Conditions


@dataclass(frozen=True)
class Arrivals:
    """Who was sent a model, and whose update came in time."""

    invited: Ids
    devices: Ids
    needed: int
    stale: "Stale | None" = None


@dataclass(frozen=True)
class Stale:
    """The older models that these devices started from."""

    models: Floats
    starts: Ids
    damping: Floats


class Synchronous:
    """Each turn waits for its cohort, up to the deadline."""

    def __init__(self, job: Job, conditions: Conditions) -> None:
        self._job, self._conditions = job, conditions
        self.state: dict[str, Array] = {"clock": np.zeros(1)}

    def cohort(self, round_: int, eligible: Ids) -> Ids:
        return invite(self._job.seed, round_, eligible, self._job.devices_per_round)

    def wait(self, cohort: Ids, turn_number: int, weights: Floats) -> Arrivals:
        now, world = float(self.state["clock"][0]), self._conditions
        turn = Turn.open(cohort, now, patience=self._job.deadline, quorum=self._job.quorum)
        turn = turn.hear(cohort, now + world.seconds[cohort], succeeded=world.succeed(cohort, turn_number))
        self.state["clock"][0] = max(turn.closes_at, now)
        return Arrivals(cohort, turn.arrived, turn.needed)


class Asynchronous:
    """Each turn takes the next buffer of updates, whichever models they started from."""

    def __init__(self, job: Job, conditions: Conditions, weights: Floats) -> None:
        assert job.buffer_size is not None
        devices = len(conditions.seconds)
        self._job, self._conditions = job, conditions
        self._buffer = Buffer(devices, size=job.buffer_size, concurrency=job.devices_per_round or devices)
        self.state = self._buffer.state
        self.state |= {
            "clock": np.zeros(1),
            "due": np.zeros(devices),
            "attempts": np.zeros(devices, np.int64),
            "versions": np.zeros(0, np.int64),
            "models": weights[None][:0],
        }

    def cohort(self, round_: int, eligible: Ids) -> Ids:
        return generator(self._job.seed, Purpose.COHORT, round_).permutation(eligible)

    def wait(self, cohort: Ids, turn_number: int, weights: Floats) -> Arrivals:
        state, buffer, world = self.state, self._buffer, self._conditions
        invited = [cohort[:0]]
        while not buffer.full:
            started = buffer.start(cohort, turn_number)
            state["due"][started] = state["clock"] + world.seconds[started]
            state["attempts"][started] += 1
            invited.append(started)
            if not len(training := buffer.training):
                break
            first = training[[state["due"][training].argmin()]]
            state["clock"] = state["due"][first]
            succeeded = world.succeed(first, state["attempts"][first])[0] and first[0] in cohort
            buffer.hear(int(first[0]), succeeded=bool(succeeded))
        devices, versions = buffer.flush()

        known, models = np.append(state["versions"], turn_number), np.vstack([state["models"], weights])
        in_use = np.isin(known, state["version"])
        state["versions"], state["models"] = known[in_use], models[in_use]
        stale = Stale(models, np.searchsorted(known, versions), damping(turn_number - versions))
        return Arrivals(np.concatenate(invited), devices, 1, stale)
