"""Turns tensors and Datasets into what the data package reads."""

import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from tierfed.core.arrays import Array, Ids
from tierfed.core.errors import InputError
from tierfed.core.garbage import collector_paused
from tierfed.data.arrays import Pair
from tierfed.data.on_demand import OnDemand, surveyed
from tierfed.learn.setting import seeded

_KEPT_BYTES = 2**30  # Of Dataset rows, over all devices. Past this they are read for each batch.
_KINDS = "an (x, y) pair of tensors or arrays, a Dataset, a data frame or a path"


def _array(values: Any) -> Array:
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return np.asarray((values.float() if values.dtype == torch.bfloat16 else values).numpy())
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"Rows must all have one shape. Pad or resize them. ({error})") from error
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"Tensors and arrays must hold numbers, not {array.dtype}. Pass a data frame instead."
        )
    return array


def _item(item: Any) -> tuple[Array, Array]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"A Dataset's items must be (x, y) pairs, not {type(item).__name__}. Wrap it.")
    return _array(item[0]), _array(item[1])


class _LazyInputs:
    """Reads a Dataset's rows when a batch needs them, so augmentation is drawn afresh and memory is spared."""

    def __init__(self, dataset: Any, first: Array) -> None:
        self._dataset, self.dtype = dataset, first.dtype
        self.shape = (len(dataset), *first.shape)
        self._lock = threading.Lock()  # Datasets that hold a file open are seldom safe to share.

    def __reduce__(self) -> tuple[Any, ...]:  # For Ray's workers, which make a lock of their own.
        return _LazyInputs, (self._dataset, np.zeros(self.shape[1:], self.dtype))

    def __getitem__(self, rows: Ids) -> Array:
        with self._lock:
            items = [_item(self._dataset[row])[0] for row in rows.tolist()]
        return _array(items).astype(self.dtype, copy=False).reshape(len(rows), *self.shape[1:])


def _generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        numpy_state[1].tobytes(),
        numpy_state[2],
        random.getstate(),
    )


def _from_dataset(dataset: Any, allowance: int) -> Pair | None:
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        return _pair([tensor[list(dataset.indices)] for tensor in dataset.dataset.tensors])
    if type(dataset) is TensorDataset:
        return _pair(dataset.tensors)
    with seeded(0):
        if isinstance(dataset, IterableDataset):
            items = [_item(item) for item in dataset]
        elif len(dataset):
            before, first = _generators(), _item(dataset[0])[0]
            if before != _generators() or first.nbytes * len(dataset) > allowance:
                labels = [_item(dataset[row])[1] for row in range(len(dataset))]
                return Pair(_LazyInputs(dataset, first), _array(labels))
            items = [_item(dataset[row]) for row in range(len(dataset))]
        else:
            items = []
    return _pair(list(zip(*items, strict=True))) if items else None


def _pair(parts: Any) -> Pair:
    if len(parts) != 2:
        raise InputError(f"A device's data must be {_KINDS}; this has {len(parts)} parts.")
    return Pair(_array(parts[0]), _array(parts[1]))


def _is_values(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_source(data: Any, allowance: int = _KEPT_BYTES) -> Any:
    """One device's data. Paths and data frames pass through; an empty Dataset gives None."""
    if isinstance(data, tuple | list):
        return _pair(data)
    if isinstance(data, str | os.PathLike) or hasattr(data, "columns"):
        return data
    if isinstance(data, DataLoader):
        raise InputError("Pass the DataLoader's .dataset, and its batch size as batch_size.")
    if isinstance(data, Dataset) or (
        hasattr(data, "__getitem__") and not _is_values(data) and not isinstance(data, dict)
    ):
        return _from_dataset(data, allowance)
    raise InputError(f"A device's data must be {_KINDS}, not {type(data).__name__}.")


def _with_labels(data: Any) -> Any:
    return (data, np.zeros(len(data), np.int64)) if _is_values(data) else data


def as_unlabelled_source(data: Any) -> Any:
    """As `as_source`, but a tensor or array of inputs alone will do."""
    return as_source(_with_labels(data))


def as_sources(data: Any, *, unlabelled: bool = False) -> list[Any]:
    """A list of devices' data, from such a list or from a single device's. If `unlabelled`, inputs will do."""
    if isinstance(data, OnDemand):
        return [surveyed(data, _array)]
    data = list(data) if isinstance(data, Iterator) else data
    if unlabelled and not isinstance(data, tuple):  # A tuple is still one device's pair.
        data = [_with_labels(entry) for entry in (data if isinstance(data, list) else [data])]
    listed = isinstance(data, tuple | list) and not (len(data) and _is_values(data[0]))
    entries = list(data) if listed else [data]
    with collector_paused():
        sources = [as_source(entry, _KEPT_BYTES // len(entries)) for entry in entries]
    if all(source is None for source in sources):
        raise InputError(f"There is no data. Give a list with, for each device, {_KINDS}.")
    if any(source is None for source in sources):
        other = next((source for source in sources if isinstance(source, Pair)), None)
        if other is None:
            raise InputError("An empty Dataset cannot be mixed with files or frames. Leave it out.")
        nothing = Pair(other.x[np.arange(0)], other.y[:0])
        return [nothing if source is None else source for source in sources]
    return sources
