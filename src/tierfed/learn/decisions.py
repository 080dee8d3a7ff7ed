"""From a model's outputs to the columns that `predict` gives. Needs no PyTorch."""

import numpy as np

from tierfed.core.anomalies import Anomalies
from tierfed.core.arrays import Array, Floats
from tierfed.core.errors import InputError
from tierfed.core.metrics import Classes, as_logits, probabilities
from tierfed.data.schema import Schema

_MOST_PROBABILITIES = 20  # With more classes than this, only the chosen one's is given.


def predictions(outputs: Floats, schema: Schema, *, rare: int, threshold: float) -> dict[str, Array]:
    if schema.task == "anomaly":
        scores = outputs.ravel()
        chosen = Anomalies(threshold).decide(scores)
        names = np.array([*schema.classes, "unknown"])
        return {"prediction": chosen if schema.kind == "tensor" else names[chosen], "score": scores}
    if schema.task == "regress":
        values = schema.unscale_target(outputs.reshape(len(outputs), -1).astype(np.float64))
        return {f"prediction_{i + 1}" if i else "prediction": column for i, column in enumerate(values.T)}
    if outputs.ndim > 2:
        raise InputError("This model gives many labels a row, which fit no table. Call its module directly.")
    logits = as_logits(outputs)
    count = logits.shape[1]
    chosen, shares = Classes(count, rare, threshold).decide(logits), probabilities(logits)
    names = np.array(schema.class_names(count))
    columns = {"prediction": chosen if schema.kind == "tensor" else names[chosen]}
    if count > _MOST_PROBABILITIES:
        return columns | {"probability": shares[np.arange(len(chosen)), chosen]}
    return columns | {f"probability_{name}": column for name, column in zip(names, shares.T, strict=False)}
