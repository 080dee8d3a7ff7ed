"""Records the operations behind a function of tensors, and finds how they depend on the batch size.

The function runs for two sizes, and the numbers that differ become variables. That takes a fraction of the
time of tracing with symbolic shapes, which also cannot follow every backward pass.
"""

import hashlib
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes

from tierfed.core.arrays import Array
from tierfed.learn.plans.errors import UnexportableError
from tierfed.learn.recording import Mode

aten = torch.ops.aten


@dataclass(frozen=True)
class Varying:
    """`scale * rows ** power + offset`, for a batch of any number of rows."""

    scale: float
    offset: int = 0
    power: int = 1


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. The sides of its shape are whole numbers or `Varying`."""

    name: str
    shape: tuple[Any, ...]
    dtype: torch.dtype
    from_data: bool = False


@dataclass
class Tape:
    inputs: list[Value] = field(default_factory=list)
    calls: list[tuple[str, list[Any], list[Value | None]]] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)


def _name(operation: Any) -> str:
    return str(operation.overloadpacket.__name__)


class Recorder(Mode):
    """Writes down the operations named in `known`, and breaks others down into those.

    Tensors that come from elsewhere, such as frozen weights, are put in `constants` under their content.
    """

    def __init__(self, known: Container[str], constants: dict[str, Array]) -> None:
        super().__init__()
        self.tape, self._known, self._constants = Tape(), known, constants
        self._outside: dict[int, tuple[Tensor, Value]] = {}
        self._count = 0

    def given(self, name: str, tensor: Tensor) -> Tensor:
        """Make `tensor` an input of the graph."""
        self.tape.inputs.append(self._mark(tensor, True, name))
        return tensor

    def _mark(self, tensor: Tensor, from_data: bool, name: str = "") -> Value:
        self._count += 1
        value = Value(name or f"t{self._count}", tuple(tensor.shape), tensor.dtype, from_data)
        # On the tensor itself, so that the tape keeps no activation alive.
        vars(tensor)["recorded"] = self, value
        return value

    def _value(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._value(part) for part in item]
        if not isinstance(item, Tensor):
            return item
        owner, value = vars(item).get("recorded", (None, None))
        if owner is self:
            return value
        if id(item) not in self._outside:
            array = item.detach().contiguous().numpy()
            digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
            name = f"c{digest.hexdigest()[:24]}"
            self._constants.setdefault(name, array)
            self._outside[id(item)] = item, Value(name, array.shape, item.dtype)
        return self._outside[id(item)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if func._schema.is_mutable and name.endswith("_"):
            # Only a decomposition writes in place here, and only to a tensor of its own.
            with self:
                result = getattr(aten, name[:-1])(*args, **kwargs).to(args[0].dtype)
            args[0].copy_(result)
            vars(args[0])["recorded"] = self, self._value(result)
            return args[0]
        arguments = [
            self._value(args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value))
            for i, formal in enumerate(func._schema.arguments)
        ]
        flat = [part for item in arguments for part in (item if isinstance(item, list) else [item])]
        from_data = any(isinstance(item, Value) and item.from_data for item in flat)
        if name == "_assert_async":  # PyTorch's own check of an argument. It gives no value.
            return func(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal"):
            if from_data:
                raise UnexportableError("its Python code reads a tensor's value, as `if` and `.item()` do")
            return func(*args, **kwargs)
        name = next((n for n in (f"{name}.{func._overloadname}", name) if n in self._known), "")
        if not name:
            return self._break_down(func, args, kwargs)
        # A decomposition may lay its result out unlike the kernel that it replaces.
        result = args[0].reshape(args[1]) if name in ("view", "_unsafe_view") else func(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        marks = [None if tensor is None else self._mark(tensor, from_data) for tensor in results]
        self.tape.calls.append((name, arguments, marks))
        return result

    def _break_down(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnexportableError("it draws random numbers other than by dropout")
        with self:
            result = decomposition_table.get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise UnexportableError(f"plans have no operator for {_name(func)}")
        return result

    def run(self, function: Callable[..., Mapping[str, Tensor]], inputs: Mapping[str, Tensor]) -> Tape:
        wrapped = {
            name: torch._to_functional_tensor(self.given(name, t.clone())) for name, t in inputs.items()
        }
        with self, _without_writes():
            outputs = function(**wrapped)
            for tensor in outputs.values():
                torch._functionalize_sync(tensor)
        self.tape.outputs = {
            name: self._value(torch._from_functional_tensor(tensor)) for name, tensor in outputs.items()
        }
        return self.tape


@contextmanager
def _without_writes() -> Iterator[None]:
    """Has PyTorch turn writes in place, also those through views, into operations that give new tensors."""
    torch._enable_functionalization(reapply_views=True)
    try:
        with torch.autograd.grad_mode._force_original_view_tracking(True):
            yield
    finally:
        torch._disable_functionalization()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Tensors made here are constants to the recorder."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
    with _disable_current_modes(), torch._C._ExcludeDispatchKeyGuard(keys):
        yield


def generalised(small: Any, large: Any, sizes: tuple[int, ...]) -> Any:
    """What was recorded for two batch sizes, as one record for any."""
    if isinstance(small, Tape | Value) and type(large) is type(small):
        return type(small)(**generalised(vars(small), vars(large), sizes))
    if isinstance(small, dict) and small.keys() == large.keys():
        return {key: generalised(item, large[key], sizes) for key, item in small.items()}
    if isinstance(small, list | tuple) and isinstance(large, list | tuple) and len(small) == len(large):
        return type(small)(generalised(a, b, sizes) for a, b in zip(small, large, strict=True))
    if small == large or (small != small and large != large):
        return small
    if isinstance(small, int | float) and isinstance(large, int | float):
        for power in (2, -2):  # As in a mean over pairs of rows.
            if math.isclose(small / sizes[0] ** power, large / sizes[1] ** power):
                return Varying(small / sizes[0] ** power, power=power)
        slope = (large - small) / (sizes[1] - sizes[0])
        if slope.is_integer() and float(small).is_integer():
            return Varying(int(slope), int(small - slope * sizes[0]))
        for power in (1, -1):
            if math.isclose(small / sizes[0] ** power, large / sizes[1] ** power):
                return Varying(small / sizes[0] ** power, power=power)
    raise UnexportableError("what it does depends on the number of rows in a batch")
