"""The process that runs a plan. It holds no key, can open no file or socket, and is cheap to lose.

onnxruntime cannot be interrupted within an operator, and takes its process along when it crashes, so it is
kept out of the device's own. Whole runs of steps happen here, since one step is quicker than one message.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, as onnxruntime is imported.

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from safetensors import SafetensorError
from safetensors.numpy import load

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.dropout import dropout_masks
from tierfed.core.seeds import Keys
from tierfed.core.work import Recipe
from tierfed.learn.plans import pipe
from tierfed.learn.plans.check import checked
from tierfed.learn.plans.descent import Descent
from tierfed.learn.plans.errors import PlanError

Arrays = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]
_SMALL = 200_000  # Weights, below which waking other cores costs more than it saves.
_LARGE = 2**24
_SETTINGS = {
    "load_model_format": "ONNX",  # Its other format has not been checked.
    "set_denormal_as_zero": "1",  # Tiny numbers are slow, which would let a record's values set the time.
    "force_spinning_stop": "1",
}


def _alarm(seconds: float) -> None:
    """The signal has no handler, so it ends this process even in the middle of an operator."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _confine(memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    with contextlib.suppress(OSError):  # If the machine runs out of memory, this process goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for which in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE):
        resource.setrlimit(which, (0, 0))
    if sys.platform == "linux":
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        memory = memory if hard == resource.RLIM_INFINITY else min(memory, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))


class Runner:
    """Each public method is a request: its arguments come from the pipe, and its arrays go back."""

    def open(self, manifest: dict[str, Any], memory: int, seconds: float, threads: int, parts: Array) -> None:
        _confine(memory)
        self._manifest, self._seconds, self._kind = manifest, seconds, np.dtype(manifest["kind"])
        try:
            self._constants = load(parts.tobytes())
            self._graphs = {name: checked(self._constants.pop(name).tobytes()) for name in manifest["graphs"]}
        except (SafetensorError, KeyError) as error:
            raise PlanError("it is damaged or incomplete") from error
        small = manifest["size"] + len(parts) // 4 < _SMALL and len(manifest["x"]["shape"]) < 2
        self._threads = 1 if small else threads
        self._sessions: dict[str, tuple[Any, list[str], Arrays]] = {}
        self._copies: dict[int, tuple[Floats, Descent | None]] = {}

    def _session(self, graph: str) -> tuple[Any, list[str], Arrays]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        # Each graph would keep the memory of its largest run for good.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = self._manifest["size"] < _LARGE
        for setting, value in _SETTINGS.items():
            options.add_session_config_entry(f"session.{setting}", value)
        session = onnxruntime.InferenceSession(
            self._graphs[graph], options, ["CPUExecutionProvider"], enable_fallback=False
        )
        names = [port.name for port in session.get_inputs()]
        constants = {name: self._constants[name] for name in names if name in self._constants}
        self._sessions[graph] = session, [name for name in names if name not in constants], constants
        return self._sessions[graph]

    def _run(self, graph: str, wanted: dict[str, Any], keys: Keys, **given: Any) -> Arrays:
        _alarm(self._seconds)
        session, names, constants = self._sessions.get(graph) or self._session(graph)
        given["weights"], rows, first = self._weights, len(given["x"]), self._manifest["first_mask"]
        for mask in self._manifest["graphs"][graph]:
            shape = tuple(a * rows + b for a, b in mask["sides"])
            given[f"mask{mask['number']}"] = dropout_masks(keys, first + mask["number"], shape, mask["rate"])[
                0
            ]
        inputs = constants | {name: given[name] for name in names}
        results = dict(zip(wanted, session.run(list(wanted), inputs), strict=True))
        for name, result in results.items():
            if result.shape != wanted[name] or result.dtype != self._kind:
                raise PlanError(f"its {name} is not of the type or size that it promised")
        return results

    def _training(self, rows: int) -> str:
        return "row" if rows == 1 and "row" in self._graphs else "batch"

    def load(self, weights: Floats) -> None:
        self._weights = weights
        self._descent: Descent | None = None

    def read(self) -> Arrays:
        return {"weights": self._weights}

    def begin(self, recipe: dict[str, Any], lr: float, drift: Floats | None = None) -> None:
        self._descent = Descent(Recipe(**recipe), lr, self._weights[: self._manifest["trainable"]], drift)

    def suspend(self) -> Arrays:
        """All that another process needs to go on, by `load`, `begin` and `resume`."""
        return self.read() | (self._descent.state() if self._descent else {})

    def resume(self, first: Floats, second: Floats, count: Ids) -> None:
        assert self._descent
        self._descent.restore(first, second, count)

    def step(self, x: Array, y: Array, keys: Keys, shift: Floats) -> Arrays:
        """The loss, gradients and new buffers for one batch."""
        trainable = self._manifest["trainable"]
        sides = {"gradient": trainable, "buffers": len(self._weights) - trainable}
        wanted: Shapes = {"loss": (), **{name: (side,) for name, side in sides.items() if side}}
        wanted |= {"inward": x.shape} if self._manifest["inward"] else {}
        return self._run(self._training(len(x)), wanted, keys, x=x, y=y, shift=shift)

    def learn(self, x: Array, y: Array, keys: Keys, shift: Floats) -> Arrays:
        """Train on one batch."""
        found = self.step(x, y, keys, shift)
        if self._descent and "gradient" in found:
            self._descent.step(found.pop("gradient"))
        if "buffers" in found:
            self._weights[self._manifest["trainable"] :] = found.pop("buffers")
        return found

    def forward(self, x: Array, keys: Keys, **owed: Array) -> Arrays:
        """`owed` has the arguments of a `learn` that comes first."""
        if owed:
            self.learn(**{name.removeprefix("owed_"): array for name, array in owed.items()})
        graph = "forward row" if self._training(len(x)) == "row" else "forward"
        return self._run(graph, {"outputs": (len(x), *self._manifest["y"]["shape"])}, keys, x=x)

    def steps(self, x: Array, y: Array, sizes: Ids, keys: Keys, shift: Floats) -> Arrays:
        """Train on batches that lie end to end."""
        losses, end = np.empty(len(sizes)), 0
        for i, size in enumerate(sizes.tolist()):
            batch = slice(end, end := end + size)
            losses[i] = self.learn(x[batch], y[batch], keys[i : i + 1], shift)["loss"]
        return {"losses": losses}

    def gradients(self, x: Array, y: Array, keys: Keys, together: bool) -> Arrays:
        """A gradient for each record. A graph keeps no state, and its new buffers are never asked for."""
        trainable, shift = self._manifest["trainable"], np.zeros(self._manifest["shift"], self._kind)
        if together:
            with contextlib.suppress(Exception):  # One bad record must not take the others' gradients along.
                found = self._run("rows", {"gradient": (len(x), trainable)}, keys[:1], x=x, y=y)
                return {"gradients": found["gradient"]}
        graph, wanted = self._training(1), {"gradient": (trainable,)}
        gradients = np.zeros((len(x), trainable), self._kind)
        for i in range(len(x)):
            row = slice(i, i + 1)
            # A record that fails counts as zero, since failing in the open would say something about it.
            with contextlib.suppress(Exception):
                gradients[i] = self._run(graph, wanted, keys[row], x=x[row], y=y[row], shift=shift)[
                    "gradient"
                ]
        return {"gradients": gradients}

    def rehearse(self) -> None:
        """Fail on a blank record, where that tells nothing, rather than count every real one as zero."""
        x, y = (np.zeros((1, *self._manifest[n]["shape"]), self._manifest[n]["kind"]) for n in "xy")
        self.step(x, y, np.zeros(1, np.uint64), np.zeros(self._manifest["shift"], self._kind))

    def predict(self, x: Array, y: Array | None = None) -> Arrays:
        if y is None:  # Layers that others follow have no loss to tell.
            y = np.zeros((len(x), *self._manifest["y"]["shape"]), self._manifest["y"]["kind"])
        wanted: Shapes = {"loss": ()}
        if self._manifest["outputs"] is not None:
            wanted["outputs"] = (len(x), *self._manifest["outputs"])
        return self._run("predict", wanted, np.zeros(1, np.uint64), x=x, y=y)

    def on_copy(self, copy: int, do: str, **given: Any) -> Arrays | None:
        """A request on one of several copies of the weights, as an edge keeps one for each device."""
        held = self._copies.pop(copy, (np.zeros(0), None))
        if do == "drop":
            return None
        self._weights, self._descent = held
        try:
            reply: Arrays | None = getattr(self, do)(**given)
        finally:  # Under privacy, a row that fails must not change what later rows give.
            self._copies[copy] = self._weights, self._descent
            self.load(np.zeros(0))
        return reply


def _reason(error: Exception) -> str:
    """Never onnxruntime's own words, which may quote a record's values."""
    if isinstance(error, PlanError):
        return str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("bad_alloc", "to allocate")):
        return "it needs more memory than this device allows a plan"
    if "out of data bounds" in str(error) or "Out of range" in str(error):
        return "an input or a label is outside the range that the model takes"
    return f"onnxruntime could not run it ({type(error).__name__})"


def _unhurried(reply: Arrays | None) -> Arrays:
    _alarm(0)
    return reply or {}


def serve() -> None:
    requests, replies = sys.stdin.buffer, pipe.reply_stream()
    np.seterr(all="ignore")
    runner = Runner()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            header, layout = pipe.receive_header(requests)
            goes_on = False
            try:
                given: dict[str, Any] = header | pipe.receive_arrays(requests, layout)
                goes_on = "copy" in given  # One device's bad batch must not end the others' turns.
                reply = runner.on_copy(**given) if goes_on else getattr(runner, given.pop("do"))(**given)
                pipe.send(replies, {}, _unhurried(reply))
            except Exception as error:
                pipe.send(replies, {"error": _reason(error), "goes on": goes_on}, _unhurried(None))
                if not goes_on:
                    return


if __name__ == "__main__":
    serve()
