"""What other tools call our options, so that a wrong guess is answered with the right name."""

from collections.abc import Collection

from tierfed.core.errors import nearest

_CALLED = {
    "label": "target y labels label_column target_column",
    "ignore": "drop exclude",
    "devices": "clients num_clients n_clients num_devices num_supernodes nodes sites workers",
    "devices_per_round": "clients_per_round fraction_fit fraction_train cohort_size",
    "rounds": "num_rounds n_rounds num_server_rounds",
    "local_epochs": "epochs num_epochs",
    "lr": "learning_rate",
    "method": "strategy algorithm",
    "accelerator": "device gpu cuda",
    "epsilon": "dp eps private privacy target_epsilon noise_multiplier",
    "clip": "max_grad_norm clipping_norm",
    "aggregation": "secagg secure secure_aggregation",
    "holdout": "test_size test_split",
    "out": "output output_dir save",
    "seed": "random_state",
    "separator": "sep delimiter",
    "loss": "criterion loss_fn",
}
_OURS = {other: ours for ours, others in _CALLED.items() for other in others.split()}


def our_name(name: str, known: Collection[str]) -> str | None:
    """The one of `known` that `name` surely means.

    >>> our_name("num-clients", ["devices"]), our_name("Batch-Size", ["batch_size"]), our_name("clients", ["lr"])
    ('devices', 'batch_size', None)
    """
    name = name.casefold().replace("-", "_")
    return next((meant for meant in (name, _OURS.get(name)) if meant in known), None)


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence for an unknown option, or nothing. `loss` is an argument wherever `model` is an option."""
    meant = our_name(name, [*known, "loss"] if "model" in known and name != "loss" else known)
    return f" Did you mean {meant!r}?" if meant else nearest(name, known)
