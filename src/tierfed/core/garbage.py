"""Spares Python's cycle collector passes over objects that are made to last."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that makes a great many objects and no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_less_often() -> None:
    """For a short-lived process of our own. PyTorch's import makes so many objects that a full pass takes 0.1 s.

    The passes at exit must stay: without them Triton, which comes with PyTorch on Linux, prints pages about leaks.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)
