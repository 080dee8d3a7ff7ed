"""The options of the placement commands: flags and keywords alike."""

from typing import Literal

from pydantic import Field

from tierfed.core.data_options import ReadOptions
from tierfed.core.watch_options import Location

Part = Literal["train", "validation", "test", "all"]


class HistoryOptions(ReadOptions):
    overcommit: float | None = Field(
        None,
        ge=1,
        le=100,
        description="How many times over a host's CPU and memory may be requested: 1; Bitbrains 4.",
    )
    part: Part | None = Field(None, description="The part of a trace to use: chosen to keep tests apart.")
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes every random choice except keys.")


class ModelOptions(ReadOptions):
    centre: Location | None = Field(
        None, description="Use this centre's personal model: its name, or in the field its home folder."
    )
    headroom: float = Field(
        0.1, ge=0, le=1, description="The share of hosts on which the model keeps room for very large tasks."
    )


class ReplayOptions(HistoryOptions, ModelOptions):
    hosts: int | None = Field(None, ge=1, le=100_000, description="Hosts: a history's own, or else 32.")
    tasks: int | None = Field(
        None, ge=1, le=1_000_000, description="The most tasks: all, or 4,500 for Bitbrains."
    )
    load: float | None = Field(
        None, ge=0.01, le=10, description="Pace arrivals to request this share: as in a history, or else 0.5."
    )
    cpu_scale: float = Field(1, ge=0.01, le=100, description="Multiply the CPU that tasks request and use.")
    bandwidth_scale: float = Field(1, ge=0.01, le=100, description="The same for the network.")


class TrainOptions(HistoryOptions):
    centres: int | None = Field(
        None, ge=1, le=200, description="Centres to split one HISTORY among, or to wait for in the field: 3."
    )
    method: Literal["fedavg", "pooled", "alone"] = Field(
        "fedavg", description="pooled and alone are not federated."
    )
    aggregation: Literal["paillier", "masked", "plain"] | None = Field(
        None, description="How sums hide their parts: paillier."
    )
    key_bits: int | None = Field(None, description="The size of the Paillier key: 3072.")
    min_group: int | None = Field(None, description="The fewest centres in a sum that a server may open: 3.")
    engine: Literal["local", "processes"] = Field(
        "local", description="processes is a real federation on loopback."
    )
    edges: int | None = Field(None, description="Edges between the centres and the cloud: 1.")
    rounds: int = Field(10, ge=1, description="Federated rounds.")
    local_epochs: float = Field(1, gt=0, description="Passes over a centre's rows in a round.")
    lr: float = Field(0.002, gt=0, description="Adam's learning rate.")
    personalize_epochs: float | None = Field(
        None, description="Epochs that each centre trains alone at the end: 2."
    )


class LiveOptions(ModelOptions):
    metrics: Location | None = Field(
        None, description="A Prometheus server's URL, a table of readings, or psutil."
    )
    queries: Location | None = Field(
        None, description="A TOML file of PromQL to use in place of node_exporter's."
    )
    interval: float = Field(10, ge=0.1, le=3600, description="Seconds between looks at the metrics.")
    max_age: float = Field(180, gt=0, description="Seconds after which a reading is stale.")
    settle: float = Field(60, ge=0, le=86_400, description="Seconds until a new task shows in the readings.")


class AssignOptions(LiveOptions):
    overcommit: float = Field(
        1, ge=1, le=100, description="How many times over CPU and memory may be requested."
    )


class ServeOptions(LiveOptions):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8470, ge=0, le=65535, description="The port to listen on.")
    tls_cert: Location | None = Field(None, description="A PEM file with this server's certificate and key.")
    client_ca: Location | None = Field(
        None, description="A PEM file with the authority that certifies the scheduler."
    )
    kube_api: str | None = Field(None, description="The API server's URL: in a pod, that of its own cluster.")
    kube_token: Location | None = Field(
        None, description="A file with a token that may list and watch pods and nodes."
    )
    kube_ca: Location | None = Field(
        None, description="A PEM file with the authority that certifies the API server."
    )
