"""A run's account of itself: a record for each round, what to warn of, and when to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tierfed.core.job import Job
from tierfed.core.keeping import Keeper

_MOST_NAMED = 10
_MOST_NOTICES = 100


@dataclass
class Facts:
    """What happened in a round."""

    counted: int = 0
    loss: float | None = None
    left_out: set[int] = field(default_factory=set)
    isolated: list[int] = field(default_factory=list)
    why_unchanged: str | None = None

    def too_few(self, counted: int, invited: int) -> None:
        some = f"only {counted} of {invited} devices' updates could be used"
        self.why_unchanged = (
            some if counted else "no usable update came in, or no group had enough left to open its sum"
        )


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


@dataclass
class Journal:
    """Plain values only, since it is stored as JSON."""

    rounds: int = 0
    seconds: float = 0.0
    learned: bool = False
    unchanged: str | None = None
    stopped: str | None = None
    left_out: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    keeper: Keeper = field(default_factory=Keeper)

    def note(self, text: str) -> None:
        if len(self.notices) < _MOST_NOTICES:
            self.notices.append(text)

    def record(self, facts: Facts, seconds: float, name_of: Callable[[int], str]) -> dict[str, Any]:
        """Close a round, and return its line for the history."""
        self.rounds += 1
        self.seconds += seconds
        self.learned |= facts.counted > 0
        record: dict[str, Any] = {"round": self.rounds, "seconds": seconds, "devices": facts.counted}
        if facts.loss is not None:
            record["loss"] = facts.loss
        if facts.left_out:
            record["left_out"] = [name_of(device) for device in sorted(facts.left_out)]
            known = set(self.left_out)
            if new := [name for name in record["left_out"] if name not in known]:
                self.left_out += new
                self.note(
                    f"Warning: round {self.rounds} left out {listed(new)}, whose update was not finite or far too "
                    "large. Look for NaN or infinity in that data, or lower lr."
                )
        if facts.isolated:
            record["isolated"] = [name_of(device) for device in facts.isolated]
            self.note(
                f"Warning: round {self.rounds} isolated {listed(record['isolated'])} for repeated outliers. To let "
                "a device back in, name it in trust."
            )
        if facts.why_unchanged:
            record["unchanged"] = facts.why_unchanged
            if facts.why_unchanged != self.unchanged:
                self.note(f"Warning: round {self.rounds} kept the old model: {facts.why_unchanged}.")
        self.unchanged = facts.why_unchanged
        return record

    def keeps(self, job: Job, record: dict[str, Any], validation_loss: float | None) -> bool:
        """Take in the round's validation loss, and say whether its model replaces the one kept so far."""
        if validation_loss is None:
            return False
        record["validation_loss"] = validation_loss
        kept = self.keeper.keeps(job, self.rounds, validation_loss)
        if self.keeper.gives_up(job, self.rounds):
            self.stopped = "patience"
        return kept

    def on_curve(self, job: Job, points: int) -> bool:
        """Whether the round just closed is one of about `points` that are scored for the learning curve."""
        assert job.rounds
        return self.rounds % -(-job.rounds // points) == 0 or self.rounds == job.rounds

    def over(self, job: Job) -> bool:
        return self.stopped is not None or self.rounds >= (job.rounds or 0)

    def close(self) -> None:
        if not self.learned:
            self.note("Warning: no round had a usable update, so the model is untrained.")
