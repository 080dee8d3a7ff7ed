"""Which round's model to keep, and when to stop, from validation losses alone."""

from dataclasses import dataclass

from tierfed.core.job import Job

# In nats, or in shares of a regression label's variance. A smaller rise is mostly chance, or growing confidence
# on a few wrong labels, while the later model's decisions are still getting better.
TOLERANCE = 0.015


@dataclass
class Keeper:
    """Plain numbers only, since it is stored in checkpoints as JSON."""

    kept_round: int = 0  # 0 means the last.
    best_round: int = 0
    best_loss: float | None = None

    def keeps(self, job: Job, round_: int, loss: float) -> bool:
        """Take in a round's validation loss, and say whether its model replaces the one kept so far."""
        if self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.best_round = loss, round_
        if job.keep == "auto":
            kept = loss <= self.best_loss + TOLERANCE
        else:
            kept = job.keep == "best" and self.best_round == round_
        if kept:
            self.kept_round = round_
        return kept

    def gives_up(self, job: Job, round_: int) -> bool:
        return job.patience is not None and round_ - self.best_round >= job.patience
