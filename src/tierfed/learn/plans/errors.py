"""How making or running a plan fails."""

from tierfed.core.errors import InputError, TierfedError


class PlanError(TierfedError):
    """A plan was refused or stopped. The device is unharmed."""


class PlanLost(PlanError):
    """Its process ended in the middle of a turn. Doing the turn again may work."""


class UnexportableError(InputError):
    """The model cannot be a plan, so only devices with PyTorch can train it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This model cannot train without PyTorch: {reason}. "
            "Change that part, or use devices that have PyTorch and whose policy names the model."
        )
        self.reason = reason
