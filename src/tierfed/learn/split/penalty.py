"""Distance correlation (Szekely et al. 2007), as a penalty on activations (NoPeek, Vepakomma et al. 2020)."""

from torch import Tensor

_TINY = 1e-9  # Keeps the roots differentiable where rows are equal.


def _centred_distances(rows: Tensor) -> Tensor:
    rows = rows - rows.mean(0, keepdim=True)
    squares = (rows * rows).sum(1, keepdim=True)
    squared = (squares + squares.T - 2 * rows @ rows.T).clamp(min=0)
    # Rounding leaves equal rows a distance in proportion to the data's scale, so the floor follows that too.
    distances = (squared + 1e-5 * squares.mean().detach() + _TINY).sqrt()
    return distances - distances.mean(0, keepdim=True) - distances.mean(1, keepdim=True) + distances.mean()


def distance_correlation(inputs: Tensor, activations: Tensor) -> Tensor:
    """From 0 for independent rows to 1 where one is the other, turned and scaled."""
    a = _centred_distances(inputs.reshape(inputs.shape[0], -1).to(activations.dtype))
    b = _centred_distances(activations)
    spread = ((a * a).mean() * (b * b).mean() + _TINY**2).sqrt()
    return (((a * b).mean() / spread).clamp(min=0) + _TINY).sqrt()
