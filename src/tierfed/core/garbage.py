"""Spares Python's cycle collector passes over objects that are made to last."""

import atexit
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


def collect_less_often(*, staying: bool) -> None:
    """For a process of our own. PyTorch's import makes so many objects that one full pass takes 0.1 s.

    One that is `staying` keeps the usual pace, so that old cycles never hold much of its memory.
    """
    if not staying:
        gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)  # Python makes several more passes as it exits.
