"""One part of a cut model in training, on a device or at an edge: `core.pipeline.Piece`, from a plan."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

import numpy as np

from tierfed.core.arrays import Array, Floats
from tierfed.core.seeds import Keys
from tierfed.core.work import Recipe
from tierfed.learn.plans.errors import PlanError, PlanLost
from tierfed.learn.plans.plan import Plan
from tierfed.learn.plans.predictor import PlanPredictor
from tierfed.learn.plans.sandbox import Sandbox

_COPIES = itertools.count()


def optimizer_copies(recipe: Recipe) -> int:
    """How many vectors as long as the weights an optimiser keeps."""
    return 2 if recipe.optimizer == "adam" else int(bool(recipe.momentum))


class PlanStage(PlanPredictor):
    """Its weights and optimiser stay in the plan's process, which many stages may share."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._copy, self._kind = next(_COPIES), plan.dtype.name
        self._home: Sandbox | None = None
        self._recipe: Recipe | None = None
        self._owed: dict[str, Any] = {}

    def load(self, weights: Floats) -> Self:
        if weights.shape != (self._plan.size,):
            raise PlanError(
                f"The plan is for {self._plan.size:,} weights, and the part has {weights.size:,}."
            )
        self._ask("load", weights=weights.astype(self._kind, copy=False))
        self._recipe = None
        return self

    def begin(self, recipe: Recipe, lr: float, shift: Floats | None = None) -> Self:
        """Start a turn from the loaded weights, with a fresh optimiser. `shift` is added to logits."""
        self._ask("begin", recipe=asdict(recipe), lr=float(lr))
        self._recipe, wanted = recipe, self._plan.manifest.shift
        self._shift = (shift if shift is not None and wanted else np.zeros(wanted)).astype(self._kind)
        return self

    def weights(self) -> Floats:
        weights: Floats = self._ask("read", {"weights": [self._kind, [self._plan.size]]})["weights"]
        return weights

    def forward(self, x: Array, key: Keys) -> Floats:
        given, self._owed = {f"owed_{name}": array for name, array in self._owed.items()}, {}
        given |= self._plan.inputs(x)
        outputs: Floats = self._ask("forward", self._outputs(x), **given, keys=key)["outputs"]
        return outputs

    def backward(self, x: Array, gradient: Floats, key: Keys) -> Floats | None:
        if self._plan.manifest.inward:
            passed: Floats = self.learn(x, gradient, key)[1]
            return passed
        self._catch_up()
        if self._plan.size:  # Nobody waits for this step, so it goes with the next request.
            self._owed = self._plan.batch(x, gradient) | {"keys": key, "shift": self._shift}
        return None

    def _catch_up(self) -> None:
        owed, self._owed = self._owed, {}
        if owed:
            self._ask("learn", {"loss": [self._kind, []]}, **owed)

    def learn(self, x: Array, y: Array, key: Keys) -> tuple[float, Any]:
        plan, expected = self._plan, {"loss": [self._kind, []]}
        expected |= {"inward": [self._kind, list(x.shape)]} if plan.manifest.inward else {}
        found = self._ask("learn", expected, **plan.batch(x, y), keys=key, shift=self._shift)
        return float(found["loss"]), found.get("inward")

    def infer(self, rows: Array) -> Floats:
        """What layers that others follow pass on, when the model predicts."""
        expected = self._outputs(rows) | {"loss": [self._kind, []]}
        outputs: Floats = self._ask("predict", expected, **self._plan.inputs(rows))["outputs"]
        return outputs

    def infer_singly(self, rows: Array) -> Floats:
        """The same under privacy. A plan could mix rows, or fail on one in order to tell something of it."""
        found = np.full((len(rows), *self._plan.manifest.y.shape), np.nan, self._kind)
        for place in range(len(rows)):
            try:
                found[place] = self.infer(rows[place : place + 1])[0]
            except PlanLost:
                raise
            except PlanError:
                continue
        return found

    def state(self) -> dict[str, Array]:
        """What another machine needs in order to go on with this turn."""
        layout = {"weights": [self._kind, [self._plan.size]]}
        if self._recipe:
            for number, name in enumerate(("first", "second")):
                layout[name] = [
                    self._kind,
                    [self._plan.trainable * (number < optimizer_copies(self._recipe))],
                ]
            layout["count"] = ["int64", [1]]
        state: dict[str, Array] = self._ask("suspend", layout)
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take up the optimiser in `state`, after `load` and `begin`."""
        self._ask("resume", None, **{name: state[name] for name in ("first", "second", "count")})

    def close(self) -> None:
        self._owed = {}
        if self._home and self._home.process.poll() is None:
            with contextlib.suppress(PlanError):
                self._ask("drop")
        self._home = None

    def _outputs(self, rows: Array) -> dict[str, Any]:
        return {"outputs": [self._kind, [len(rows), *self._plan.manifest.y.shape]]}

    def _ask(self, do: str, expected: Mapping[str, Any] | None = None, **given: Any) -> Any:
        self._catch_up()
        with self._plan.running() as sandbox:
            self._home = sandbox if do == "load" else self._home
            if sandbox is not self._home:
                raise PlanLost("The plan was stopped: its process has ended, with the weights that it held.")
            try:
                return sandbox.ask(do, expected, copy=self._copy, **given)
            except PlanError as error:
                if sandbox.process.poll() is None:
                    raise
                raise PlanLost(str(error)) from error
