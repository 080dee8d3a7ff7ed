"""Seconds a round in simulation: tierfed against a plain PyTorch loop and two-process pfl.

    python benchmarks/rounds.py --pfl PATH/TO/PYTHON [fleet unequal images silos]
    python benchmarks/rounds.py --flower PATH/TO/PYTHON fleet images
    python benchmarks/rounds.py --cuda many-images
    python benchmarks/rounds.py --memory

Each contender runs in a process of its own, in turn. A figure is the median time between the ends of
rounds, and then the median of the repeats. The loop gets the better of one thread and all. With --flower,
the two Ray engines are compared, each in a network namespace that has only loopback: Linux and root.
"""

import argparse
import dataclasses
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from workloads import WORKLOADS, Workload

OPTIMISERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def epoch(work: Workload, model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimiser = OPTIMISERS[work.optimizer](model.parameters(), lr=work.lr)
    for inputs, labels in zip(x.split(work.batch_size), y.split(work.batch_size), strict=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()


def loop(work: Workload, where: str) -> list[float]:
    devices, model, ends = [(x.to(where), y.to(where)) for x, y in work.devices()], work.model().to(where), []
    parameters = list(model.parameters())
    shared = [p.detach().clone() for p in parameters]
    for _ in range(work.rounds):
        cohort, sums = random.sample(devices, work.cohort), [torch.zeros_like(p) for p in shared]
        for x, y in cohort:
            with torch.no_grad():
                torch._foreach_copy_(parameters, shared)
            epoch(work, model, x, y)
            with torch.no_grad():
                torch._foreach_add_(sums, parameters, alpha=len(y))
        shared = torch._foreach_div(sums, sum(len(y) for _, y in cohort))
        shared[0].sum().item()  # Waits for a GPU.
        ends.append(time.perf_counter())
    return ends


def ours(work: Workload, where: str, engine: str = "local") -> list[float]:
    import tierfed
    from tierfed.core.events import RoundEnded

    ends = []
    options = {name: getattr(work, name) for name in ("rounds", "batch_size", "optimizer", "lr")}
    tierfed.train(
        work.devices(),
        model=work.model(),
        devices_per_round=work.cohort,
        accelerator=where,
        engine=engine,
        on_event=lambda event: ends.append(time.perf_counter()) if isinstance(event, RoundEnded) else None,
        **options,
    )
    return ends


def ours_on_ray(work: Workload, where: str) -> list[float]:
    return ours(work, where, "ray")


def flower(work: Workload, where: str) -> list[float]:
    from flwr import app, clientapp, serverapp, simulation
    from flwr.serverapp.strategy import FedAvg

    client, server, ends, nodes = clientapp.ClientApp(), serverapp.ServerApp(), [], len(work.sizes)

    @client.train()
    def train(message: app.Message, context: app.Context) -> app.Message:
        import workloads  # A module outlives the call, so each worker makes the data only once.

        if not hasattr(workloads, "held"):
            workloads.held = work.devices(), work.model()
        devices, model = workloads.held
        x, y = devices[int(context.node_config["partition-id"])]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        epoch(work, model, x, y)
        reply = {
            "arrays": app.ArrayRecord(model.state_dict()),
            "metrics": app.MetricRecord({"num-examples": len(y)}),
        }
        return app.Message(app.RecordDict(reply), reply_to=message)

    @server.main()
    def conduct(grid: serverapp.Grid, context: app.Context) -> None:
        strategy = FedAvg(work.cohort / nodes, 0.0, min_train_nodes=work.cohort, min_available_nodes=nodes)
        start = app.ArrayRecord(work.model().state_dict())
        strategy.start(grid, start, work.rounds, evaluate_fn=lambda *_: ends.append(time.perf_counter()))

    resources = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"include_dashboard": False},
    }
    simulation.run_simulation(server, client, nodes, backend_config=resources)
    return ends[1:]


def pfl(work: Workload, where: str) -> list[float]:
    from pfl import algorithm, data, hyperparam
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.callback.base import TrainingProcessCallback
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    devices, model, ends = work.devices(), work.model(), []
    model.loss = lambda x, y: torch.nn.functional.cross_entropy(model(x), y)
    model.metrics = lambda x, y: {}

    class Stopwatch(TrainingProcessCallback):
        def after_central_iteration(self, *_, **__):
            ends.append(time.perf_counter())
            return False, Metrics()

    # pfl evaluates in its first round whatever it is told, and that round is not timed.
    algorithm.FederatedAveraging().run(
        algorithm.NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=10**9,
            train_cohort_size=work.cohort,
            val_cohort_size=0,
        ),
        SimulatedBackend(
            data.federated_dataset.FederatedDataset(
                lambda number: data.dataset.Dataset(devices[number], user_id=str(number)),
                data.sampling.get_user_sampler("minimize_reuse", list(range(len(devices)))),
            ),
            None,
            postprocessors=[WeightByDatapoints()],
        ),
        PyTorchModel(model, OPTIMISERS[work.optimizer], torch.optim.SGD(model.parameters(), lr=1)),
        hyperparam.NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch_size
        ),
        callbacks=[Stopwatch()],
        send_metrics_to_platform=False,
    )
    return ends


def measure(launch: list[str], contender: str, name: str, where: str, threads: int, rounds: int = 0) -> dict:
    with tempfile.NamedTemporaryFile("r") as result:
        task = json.dumps([contender, name, where, rounds, result.name])
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"FLWR_TELEMETRY_ENABLED": "0", "PYTHONPATH": str(Path(__file__).resolve().parent)}
        # Two-process pfl sometimes aborts as it exits, so success is judged by the result.
        done = subprocess.run(
            [*launch, __file__, "--task", task], env=environment, capture_output=True, text=True
        )
        return json.loads(result.read() or sys.exit(done.stderr))


def perform(contender: str, name: str, where: str, rounds: int, result: str) -> None:
    work = WORKLOADS[name]
    ends = globals()[contender](dataclasses.replace(work, rounds=rounds or work.rounds), where)
    if os.environ.get("RANK", "0") == "0":
        seconds = statistics.median(b - a for a, b in pairwise(ends))
        with open(result, "w") as file:  # noqa: PTH123
            json.dump(
                {"seconds": seconds, "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}, file
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["fleet", "unequal", "images", "silos"])
    parser.add_argument("--pfl", help="a Python that has pfl[pytorch]")
    parser.add_argument("--flower", help="a Python that has flwr[simulation] and torch")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--memory", action="store_true", help="peak memory of the fleet, by rounds")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        return perform(*json.loads(options.task))
    here, cores, where = [sys.executable], os.cpu_count() or 1, "cuda" if options.cuda else "cpu"
    if options.memory:
        for rounds in (10, 1000, 10_000):
            print(f"{rounds:>6} rounds: {measure(here, 'ours', 'fleet', where, cores, rounds)['mb']:.0f} MB")
        return None

    entries = [("ours", here, cores), ("loop", here, 1), ("loop", here, cores)]
    if options.pfl:
        torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
        entries.append(("pfl", [options.pfl, *torchrun], max(cores // 2, 1)))
    if options.flower:
        sealed = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        entries = [("ours_on_ray", [*sealed, *here], 1), ("flower", [*sealed, options.flower], 1)]
    for name in options.names:
        repeats = [
            [measure(launch, who, name, where, n) for who, launch, n in entries]
            for _ in range(options.repeats)
        ]
        best: dict[str, float] = {}
        for (who, _, _), runs in zip(entries, zip(*repeats, strict=True), strict=True):
            best[who] = min(statistics.median(run["seconds"] for run in runs), best.get(who, float("inf")))
        own = best.pop(entries[0][0])
        rivals = [f"{who} {best[who] * 1e3:.1f} ms ({best[who] / own:.1f}x)" for who in best]
        print(
            f"{name}: tierfed {own * 1e3:.2f} ms, {repeats[0][0]['mb']:.0f} MB;",
            "; ".join(rivals),
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
