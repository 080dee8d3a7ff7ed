import pytest
import torch
from torch import nn

import tierfed
from tierfed.core.errors import InputError
from tierfed.learn.models import ARCHITECTURES, architecture, build
from tierfed.learn.stacks import layers_of

ROWS = [(1,), (7,), (3, 40)]
IMAGES = [(1, 1, 1), (1, 4, 4), (1, 28, 28), (3, 33, 70), (16, 16)]
CASES = [(name, shape) for name in ARCHITECTURES for shape in (IMAGES if name.endswith("cnn") else ROWS)]


@pytest.mark.parametrize(("name", "shape"), CASES)
def test_a_model_is_a_plain_stack_that_keeps_rows_apart_and_learns(name, shape):
    model = build(name, shape, 3, seed=0)
    assert type(model) is nn.Sequential and layers_of(model) and not list(model.buffers())
    x, y = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3
    assert model(x).shape == (6, 3)
    torch.testing.assert_close(model(x)[:1], model(x[:1]), atol=1e-4, rtol=1e-4)

    before = nn.functional.cross_entropy(model(x), y)
    before.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    assert nn.functional.cross_entropy(model(x), y) < before


def test_the_seed_alone_fixes_the_weights():
    state = torch.get_rng_state()
    first, again, other = (build("mlp", (4,), 2, seed)[1].weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("name", "shape"), [("mlp", (20,)), ("cnn", (1, 28, 28))])
def test_privacy_gets_a_smaller_model(name, shape):
    plain, private = (build(architecture(name, private=p), shape, 10, 0) for p in (False, True))
    assert sum(map(torch.numel, private.parameters())) < sum(map(torch.numel, plain.parameters())) / 2
    assert architecture("linear", private=True) == "linear"


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        ("cnn", (9,), "Use mlp or cnn1d"),
        ("cnn1d", (1, 8, 8), "use cnn"),
        (lambda a, b, c: nn.Linear(2, 2), (2,), "works as factory"),
        (lambda shape, outputs: 5, (2,), "must return an nn.Module"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, shape, message):
    with pytest.raises(InputError, match=message):
        build(model, shape, 2, 0)


def test_lazy_layers_get_their_shapes_and_the_users_module_is_untouched():
    lazy = nn.Sequential(nn.LazyLinear(2))
    assert build(lazy, (5,), 2, 0)[0].weight.shape == (2, 5)
    assert nn.parameter.is_lazy(lazy[0].weight)


def test_predicting_copies_no_weights_and_leaves_the_module_as_it_was():
    x, seen = torch.randn(8, 4), []
    net = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout(0.5))
    result = tierfed.train([(x, torch.arange(8) % 2)], model=net, rounds=1, executor="eager")
    module = result.model.train()
    module[0].register_forward_hook(lambda layer, *_: seen.append(layer.weight.data_ptr()))
    assert result.predict(x).equals(result.predict(x))
    assert module.training
    assert torch.cuda.is_available() or set(seen) == {module[0].weight.data_ptr()}
