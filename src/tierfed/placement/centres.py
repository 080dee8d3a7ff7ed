"""Decides who learns from what: the rows for public pre-training, and those of each centre."""

from collections.abc import Callable, Sequence

import numpy as np

from tierfed.core.arrays import Floats
from tierfed.core.errors import InputError
from tierfed.data.sources import unique
from tierfed.placement.lessons import lessons
from tierfed.placement.options import HistoryOptions
from tierfed.placement.records import Location
from tierfed.placement.traces import Trace, open_trace

Rows = tuple[Floats, Floats]


class Curriculum:
    def __init__(
        self, options: HistoryOptions, say: Callable[[str], None], earlier: dict[str, list[str]]
    ) -> None:
        self._options, self._say = options, say
        self.public: Rows | None = None
        self.centres: dict[str, Rows] = {}
        self.learned_from = dict(earlier)

    def add(
        self,
        histories: Sequence[Location | Trace],
        public: Location | Trace | None,
        centres: int,
        *,
        set_aside: bool,
    ) -> None:
        """A lone history is split among `centres`. With `set_aside`, one more share stands in for public data."""
        traces = [open_trace(each, self._options, self._options.overcommit) for each in histories]
        if len({trace.digest for trace in traces}) < len(traces):
            raise InputError(
                "Two centres have the same history, so a sum would hide less. Give each one once."
            )
        if public is not None:
            self.public = self._rows(open_trace(public, self._options, self._options.overcommit), 1)[0]
        if len(traces) != 1 or centres == 1:
            names = unique([trace.name for trace in traces])
            self.centres = {name: self._rows(trace, 1)[0] for name, trace in zip(names, traces, strict=True)}
            return
        also = ", and a share that stands in for public data" * set_aside
        self._say(f"Splitting {traces[0].name} among {centres} simulated centres{also}.")
        shares = self._rows(traces[0], centres + set_aside)
        self.public = shares.pop() if set_aside else self.public
        self.centres = {f"centre{number}": rows for number, rows in enumerate(shares, 1)}

    def _rows(self, trace: Trace, shares: int) -> list[Rows]:
        part, seed = self._options.part or ("train" if trace.published else "all"), self._options.seed
        for notice in trace.notices:
            self._say(notice)
        if part != "all" and not self._options.part:
            self._say(f"Only the train part of {trace.name} is used, so that replay can test on the rest.")
        self.learned_from[trace.digest] = sorted({*self.learned_from.get(trace.digest, ()), part})
        return list(trace.remembered("rows", key := (part, seed, shares), lambda: _shared_out(trace, *key)))


def _shared_out(trace: Trace, part: str, seed: int, shares: int) -> list[Rows]:
    """Tasks of one source stay together, so that no two centres know the same machine."""
    tasks = trace.tasks(part, None, np.random.default_rng([seed, 3]))
    sources, places = np.unique(tasks.source, return_inverse=True)
    if len(sources) < shares:  # Then they cannot.
        sources = places = np.arange(len(tasks))
    if len(sources) < shares:
        raise InputError(f"{trace.name} is too small to split {shares} ways. Give a longer history.")
    owners = np.random.default_rng([seed, 4]).permutation(len(sources))[places] % shares
    own = [tasks.take(np.flatnonzero(owners == number)) for number in range(shares)]
    return [lessons(trace.name, trace.hosts, each, [seed, 2, number]) for number, each in enumerate(own)]
