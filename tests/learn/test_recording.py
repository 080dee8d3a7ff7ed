"""A recorded function replays what it did, for a cohort of any size."""

import subprocess
import sys

import pytest
import torch

from tierfed.learn.recording import UntraceableError
from tierfed.learn.tracing import trace

OUTSIDE = torch.tensor([1.0, 2.0, 3.0])


def awkward(x):
    literal = torch.tensor([1.0, 1.0, 1.0])
    literal += x[0]
    largest, _ = (x * OUTSIDE).max(1)
    left, right = x.split([1, 2], 1)
    return [largest * OUTSIDE[1].item(), (left * right).reshape(2 * len(x)), literal]


def test_constants_literals_and_several_results_replay():
    replay = trace(awkward, lambda size: [torch.ones(size, 3)])
    for size in (1, 7, 7):
        x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
        torch.testing.assert_close(list(replay(size, x)), awkward(x))


def test_a_value_read_from_the_inputs_is_never_frozen():
    with pytest.raises(UntraceableError, match="reads a tensor's value"):
        trace(lambda x: [x * (x + 1).sum().item()], lambda size: [torch.ones(size, 3)])


def test_a_cohort_trains_without_importing_a_compiler():
    program = """
import sys, numpy as np, tierfed
pairs = [(np.eye(4, dtype=np.float32), np.arange(4) % 2)] * 3
print(tierfed.train(pairs, rounds=1).summary["executor"], {"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cohort set()\n"
