"""Which round's model to keep, and when to stop, from validation losses alone."""

from dataclasses import dataclass

from tierfed.core.job import Job


@dataclass
class Keeper:
    """Plain numbers only, since it is stored in checkpoints as JSON."""

    kept_round: int = 0  # 0 means the last.
    best_round: int = 0
    best_loss: float | None = None

    def keeps(self, job: Job, round_: int, loss: float) -> bool:
        """Take in a round's validation loss, and say whether its model replaces the one kept so far."""
        if self.best_loss is not None and loss >= self.best_loss:
            return False
        self.best_loss, self.best_round = loss, round_
        if job.keep == "best":
            self.kept_round = round_
        return job.keep == "best"

    def gives_up(self, job: Job, round_: int) -> bool:
        return job.patience is not None and round_ - self.best_round >= job.patience
