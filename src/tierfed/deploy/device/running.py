"""Starts a device: its folder, its membership and its agent."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from tierfed.core.policy import Policy
from tierfed.deploy.device.agent import Agent
from tierfed.deploy.device.holdings import Holdings
from tierfed.deploy.members.enrolment import home_of, occupy
from tierfed.deploy.members.membership import Membership

_QUIET = 8  # Seconds. Joining is tried for a minute, which is too long to say nothing.


@contextlib.contextmanager
def leaving_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, the device tells its edge that it goes. A program's own handler is left alone."""
    on_main = threading.current_thread() is threading.main_thread()
    if ours := on_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def run_device(
    home: str | os.PathLike[str] | None,
    code: str | None,
    holdings: Holdings,
    policy: Policy,
    say: Callable[[str], None],
    *,
    position: str | None = None,
    edge: str | None = None,
    represent: str | None = None,
    jobs: int | None = None,
) -> None:
    def where() -> str | None:
        return Path(position).read_text().strip() if position and Path(position).is_file() else position

    folder = home_of(home, code)
    lock = occupy(folder)  # Two agents with one identity could answer one sum twice.
    slow = threading.Timer(
        _QUIET, say, ["No answer yet. Still dialling: check the cloud's address and firewall."]
    )
    slow.start()
    try:
        with (
            leaving_on_sigterm(),
            Membership(folder, code, where(), edge=edge, represent=represent) as member,
        ):
            slow.cancel()
            say(f"This is {member.name}, with its key in {folder}. It is waiting for a job.")
            Agent(member, holdings, policy, say, position=where).run(jobs=jobs)
    finally:
        slow.cancel()
        lock.release()
