"""The job: one validated model behind flags, TOML keys and Python keywords.

`None` means "choose for me". `defaults` fills those in once it knows the data.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import tomli_w
from pydantic import BeforeValidator, ValidationError, ValidationInfo, field_validator

from tierfed.core.data_options import DataOptions, Names, Options, option
from tierfed.core.errors import InputError, nearest
from tierfed.core.other_names import suggestion
from tierfed.core.plugins import dotted
from tierfed.core.split_options import SPLIT_METHODS, SplitOptions
from tierfed.core.watch_options import WATCHING, Location, WatchOptions

MODELS = ("auto", "linear", "mlp", "cnn", "cnn1d")
METHODS = (
    "fedavg",
    "fedprox",
    "fedadam",
    "fedyogi",
    "scaffold",
    "fedbuff",
    *SPLIT_METHODS,
    "pooled",
    "alone",
)
FORMAT = 1
MOST_MASKED = 32  # A device's work grows with its masking group, so none is larger than this.
SIMULATED = ("drop_rate", "slow_share", "liar_share", "churn")
GIVEN = "python:given"  # The `model` of a job whose module or factory was handed to `tierfed.train`.


Locations = Annotated[
    tuple[Location, ...], BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike) else v)
]


class Job(WatchOptions, SplitOptions, DataOptions):
    data: Locations = option((), "Files or folders: one for each device, or one to split.")
    test: Location | None = option(None, "Test data, in place of held-out rows.")
    out: Location | None = option(None, "The run's folder. An existing run is never overwritten.")

    model: str = option("auto", f"{', '.join(MODELS)}, or package.module:factory.")
    init_from: Location | None = option(None, "A run whose model and schema to start from.")
    method: str = option("fedavg", f"{', '.join(METHODS)}, or package.module:Class.")
    edges: int = option(1, "Edges between the devices and the cloud.", ge=1)
    devices_per_round: int | None = option(None, "Devices that train in a round: all.", ge=1)
    rounds: int | None = option(None, "Rounds at the cloud.", ge=1, le=10_000_000)
    edge_rounds: int | None = option(None, "Rounds at each edge for one at the cloud.", ge=1, le=10_000)
    local_epochs: float | None = option(None, "Passes over a device's rows in a turn.", gt=0, le=10_000)
    batch_size: int | None = option(None, "Rows in a step.", ge=1, le=2**40)
    optimizer: Literal["sgd", "adam"] | None = option(None, "The devices' optimiser; sgd if only lr is set.")
    lr: float | None = option(None, "The devices' learning rate.", gt=0)
    momentum: float | None = option(None, "Momentum for sgd.", ge=0, lt=1)
    weight_decay: float | None = option(None, "Weight decay; decoupled for adam, as in AdamW.", ge=0)
    schedule: Literal["constant", "cosine"] | None = option(None, "How lr changes over the rounds.")
    skew_correction: bool | None = option(None, "Allow for each device's mix of classes in its loss.")
    server_lr: float | None = option(
        None, "The cloud's step size: usually 1, and far less for fedadam and fedyogi.", gt=0
    )
    server_momentum: float | None = option(None, "The cloud's momentum.", ge=0, lt=1)
    mu: float = option(0.01, "fedprox: the pull towards the shared model.", ge=0)
    buffer_size: int | None = option(None, "fedbuff: updates in a round: half of those training.", ge=1)
    personalize_epochs: float = option(0, "Epochs that each device trains alone at the end.", ge=0, le=10_000)
    keep: Literal["auto", "last", "best"] | None = option(
        None, "The round to keep; auto: last unless overfit."
    )
    patience: int | None = option(None, "Stop after this many rounds with no gain in validation loss.", ge=1)
    compress: Literal["none", "int8"] = option("none", "How updates and models travel.")

    aggregation: Literal["auto", "plain", "masked", "paillier"] = option(
        "auto", "How sums hide their parts. auto is masked whenever updates leave the process."
    )
    min_group: int = option(3, "The fewest devices in a sum that a server may open.", ge=3, le=16)
    group_size: int | None = option(None, "The most devices that mask together: 32.", ge=3, le=MOST_MASKED)
    key_bits: int = option(3072, "The size of the Paillier key.", ge=2048, le=8192, multiple_of=256)
    epsilon: float | None = option(None, "Train with differential privacy, within this.", ge=0.01, le=1000)
    delta: float | None = option(None, "The chance that epsilon fails to hold.", ge=1e-12, le=0.01)
    privacy_unit: Literal["record", "device"] | None = option(None, "What epsilon protects: record.")
    clip: float | None = option(None, "The L2 bound on one unit's gradient or update.", gt=0)
    colluders: int = option(0, "Devices in a group that may tell the server their share of noise.", ge=0)
    budget: float | None = option(
        None, "The epsilon that this data may spend over all jobs. Remembered.", gt=0
    )
    robust: Literal["none", "norm", "median", "trimmed", "krum"] = option("none", "A rule against liars.")
    robust_over: Literal["devices", "groups"] = option(
        "devices", "What the rule compares; groups under masks."
    )
    robust_share: float = option(0.25, "The share of liars that the rule should withstand.", gt=0, lt=0.5)
    norm_bound: float | None = option(None, "The bound for the norm rule; from the median norm.", gt=0)
    trust: Names = option((), "Devices never to isolate. With resume, it lets isolated ones back in.")

    deadline: float | None = option(
        None, "Seconds that an edge waits for updates; simulated ones in one process.", gt=0
    )
    interval: float | None = option(
        None, "Over a network: seconds from the start of one round to that of the next.", gt=0, le=366 * 86400
    )
    quorum: float = option(0, "The share of invited devices that a turn needs in order to count.", ge=0, le=1)
    drop_rate: float = option(0, "Simulate: the chance that a device fails in a turn.", ge=0, lt=1)
    slow_share: float = option(0, "Simulate: the share of devices that are slow.", ge=0, le=1)
    slow_factor: float = option(10, "Simulate: how many times slower they are.", ge=1)
    liar_share: float = option(
        0, "Simulate: the share of devices that send -10 times their update.", ge=0, lt=1
    )

    churn: float = option(
        0, "Simulate: the share of devices that join late, leave early or move.", ge=0, le=1
    )

    engine: Literal["local", "processes", "ray", "field"] = option(
        "local", "processes is a real federation on loopback; field is what submit uses."
    )
    ray_address: str | None = option(None, "ray: the cluster to join, in place of starting a local one.")
    executor: Literal["auto", "eager", "cohort"] = option("auto", "One device at a time, or all at once.")
    accelerator: Literal["auto", "cpu", "cuda"] = option("auto", "auto is CUDA when present.")

    @field_validator("model", "method")
    @classmethod
    def _known(cls, value: str, info: ValidationInfo) -> str:
        known = MODELS if info.field_name == "model" else METHODS
        if value not in known and ":" not in value:
            choices = ", ".join(known)
            hint = f" Add the name in that file: {value}:NAME." if value.endswith(".py") else ""
            raise ValueError(
                f"choose from {choices}, or give package.module:name.{hint or nearest(value, known)}"
            )
        return dotted(value)

    @property
    def federated(self) -> bool:
        return self.method not in ("pooled", "alone")

    @property
    def networked(self) -> bool:
        return self.engine in ("processes", "field")

    @property
    def protection(self) -> str:
        """The aggregation in force."""
        if self.aggregation != "auto":
            return self.aggregation
        # Those two add no updates, so there is no sum to hide.
        return "masked" if self.networked and self.method not in ("split", "vertical") else "plain"

    @property
    def unit(self) -> Literal["record", "device"] | None:
        """What differential privacy protects, if it is on."""
        return None if self.epsilon is None else self.privacy_unit or "record"

    def filled(self, **defaults: Any) -> Self:
        """A copy in which options that were left out take these values."""
        return self.model_copy(update={k: v for k, v in defaults.items() if getattr(self, k) is None})

    def anchored(self, folder: Path) -> Self:
        """A copy whose paths are absolute, taking relative ones from `folder`."""

        def anchor(path: str) -> str:
            return str((folder / Path(path).expanduser()).resolve())

        paths = {
            k: anchor(v)
            for k in ("test", "out", "init_from", "tensorboard")
            if (v := getattr(self, k)) is not None
        }
        return self.model_copy(update=paths | {"data": tuple(map(anchor, self.data))})

    def to_toml(self) -> str:
        # `out` is left out so that a run can be moved, and its job file run again.
        return tomli_w.dumps(
            {"format": FORMAT} | self.model_dump(exclude_none=True, exclude={"out", *WATCHING})
        )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}.") from error


def job_from(options: dict[str, Any], source: object) -> Job:
    if (version := options.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{source} has format {version}, and this release reads {FORMAT}. Upgrade tierfed.")
    return validated(Job, options)


def read_job(path: Path) -> Job:
    """A job file. Paths in it are relative to the file."""
    return job_from(read_toml(path), path).anchored(path.parent)


Model = TypeVar("Model", bound=Options)


def validated(model: type[Model], options: Mapping[str, Any]) -> Model:
    """Build `model` from a user's options, naming everything that is wrong with them at once."""
    try:
        return model.model_validate({key: value for key, value in options.items() if value is not None})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = str(problem["loc"][0]) if problem["loc"] else "options"
            if problem["type"] == "extra_forbidden":
                problems.append(f"Unknown option {name!r}.{suggestion(name, model.model_fields)}")
            else:
                reason = problem["msg"].removeprefix("Value error, ")
                reason = reason[0].lower() + reason[1:] + ("" if reason[-1] in ".?" else ".")
                problems.append(f"Bad {name} {problem['input']!r:.80}: {reason}")
        raise InputError("\n".join(problems)) from None
