"""What every source of readings shares: where it hands them, and how it goes on after a fault."""

import threading
import time
from collections.abc import Callable, Sequence

from tierfed.core.errors import InputError
from tierfed.data.collect.intake import Intake
from tierfed.data.collect.readings import Haul, Reading
from tierfed.data.collect.settings import Settings

_WARN_EVERY = 60.0
_LONGEST_PAUSE = 5.0


class Refused(InputError):
    """The other side, or its certificate, does not fit the settings. Trying again is unlikely to help."""


class Source:
    name: str

    def __init__(
        self,
        settings: Settings,
        intake: Intake,
        watch: Callable[[Sequence[Reading]], None],
        say: Callable[[str], None],
        stop: threading.Event,
    ) -> None:
        """`watch` sees readings as they come, before they are on disk."""
        self.settings, self.intake, self.watch, self.say, self.stop = settings, intake, watch, say, stop
        self._worked, self._told, self._pause, self._warned = False, "", 0.1, -_WARN_EVERY

    def session(self) -> None:
        """Collect over one connection, until it breaks or `stop` is set."""
        raise NotImplementedError

    def run(self) -> None:
        """A refusal at the start is the user's to fix. Once it has worked, nothing ends collection."""
        while not self.stop.is_set():
            try:
                self.session()
            except (
                Exception
            ) as error:  # The libraries let through whatever a strange answer makes them raise.
                if isinstance(error, Refused) and not self._worked:
                    raise
                reason = str(getattr(error, "strerror", None) or error).rstrip(".") or "no answer in time"
                if self._told != reason:
                    self.say(f"Warning: {self.name}: {reason}. Trying again.")
                self._told, self._pause = reason, min(2 * self._pause, _LONGEST_PAUSE)
                self.stop.wait(self._pause)

    def connected(self, how: str) -> None:
        self._worked, self._told = True, ""
        self.say(f"Collecting from {self.name}, {how}.")

    def commit(self, haul: Haul) -> None:
        self.intake.commit(haul)
        self._pause = 0.1
        if haul.faults and time.monotonic() - self._warned >= _WARN_EVERY:
            self._warned = time.monotonic()
            self.say(f"Warning: malformed: {haul.faults[0]}. More are counted, and one a minute is shown.")
