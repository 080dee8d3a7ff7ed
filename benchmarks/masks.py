"""Extra time a round for masks, against Flower's SecAgg+ on the same machine.

    python benchmarks/masks.py [--flower PYTHON]

Both sides average a million parameters from devices that do no training, with masks between all pairs, and
then do the same in the clear. The difference is the extra time. PYTHON needs `flwr[simulation]`. Flower runs
in a network namespace that has only loopback, which takes Linux, `unshare`, `ip` and root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

PARAMETERS = 1_000_000
ROWS = 100
ROUNDS = 4  # The first warms up and is not counted.


def parameters_of(shape):
    return np.random.default_rng(0).normal(scale=0.1, size=shape).astype(np.float32)


def time_tierfed(devices, masked):
    """Seconds a round, and the largest error in the mean."""
    from tierfed.core.sums import PlainAggregator, Traffic
    from tierfed.simulate.masked import MaskedAggregator

    aggregator = (MaskedAggregator if masked else PlainAggregator)(Traffic())
    ids, weights = np.arange(devices), np.full(devices, float(ROWS))
    vectors = parameters_of((devices, PARAMETERS))
    ends = []
    for _ in range(2 * ROUNDS):
        collector = aggregator.open([ids], PARAMETERS)
        collector.add(ids, vectors, weights)
        mean = collector.close()[0].mean
        ends.append(time.perf_counter())
    return round_time(ends), abs(mean - vectors.mean(axis=0, dtype=np.float64)).max()


def round_time(ends):
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def time_flower(python, devices, masked):
    with tempfile.TemporaryDirectory(prefix="fl") as home:
        # Ray asks cloud metadata addresses unless it finds this file, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = {
            "PATH": f"{python.parent}:/usr/bin:/bin:/usr/sbin:/sbin",
            "HOME": home,
            "RAY_TMPDIR": home,
            "OMP_NUM_THREADS": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        # With its own process namespace too, whatever Ray leaves running ends with the run.
        isolated = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
        isolated += ['hostname localhost && ip link set lo up && "$@"', "sh"]
        command = [*isolated, python, Path(__file__).resolve(), "--inside", str(devices), str(int(masked))]
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=150)
        result = Path(home, "result.json")
        if done.returncode or not result.exists():
            sys.exit(f"Flower failed:\n{done.stderr[-3000:]}")
        return json.loads(result.read_text())


def run_flower(devices, masked):
    """Runs in Flower's Python, inside the namespace."""
    from flwr.client import ClientApp, NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerApp, ServerConfig, strategy, workflow
    from flwr.simulation import run_simulation

    class Idle(NumPyClient):
        def fit(self, parameters, config):
            return [layer.astype(np.float32, copy=False) for layer in parameters], ROWS, {}

    model, ends, errors = parameters_of(PARAMETERS), [], []

    def after_round(number, layers, config):
        ends.append(time.perf_counter())
        errors.append(float(abs(layers[0] - model).max()))

    def serve(grid, context):
        average = strategy.FedAvg(
            min_fit_clients=devices,
            min_available_clients=devices,
            fraction_evaluate=0,
            evaluate_fn=after_round,
            initial_parameters=ndarrays_to_parameters([model]),
        )
        secure = workflow.SecAggPlusWorkflow(devices, 2 * devices // 3 + 1) if masked else None
        rounds = workflow.DefaultWorkflow(fit_workflow=secure)
        rounds(grid, LegacyContext(context, ServerConfig(num_rounds=ROUNDS), average))
        # Flower also calls `after_round` once before the first round.
        Path.home().joinpath("result.json").write_text(json.dumps([round_time(ends[1:]), errors[1]]))

    server = ServerApp()
    server.main()(serve)
    client = ClientApp(client_fn=lambda context: Idle().to_client(), mods=[secaggplus_mod] if masked else [])
    ray = {
        "num_cpus": len(os.sched_getaffinity(0)),
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
    }
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}, "init_args": ray}
    run_simulation(server, client, devices, backend_config=backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flower", type=Path, metavar="PYTHON", help="a Python that has Flower")
    parser.add_argument("--inside", type=int, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        run_flower(*arguments.inside)
        return
    systems = {"tierfed": time_tierfed}
    if arguments.flower:
        systems["Flower"] = lambda devices, masked: time_flower(arguments.flower.absolute(), devices, masked)
    print("devices  system    plain s  masked s  extra s  against tierfed  largest error")
    for devices in (10, 30):
        extras = []
        for name, measure in systems.items():
            (plain, _), (masked, error) = measure(devices, False), measure(devices, True)
            extras.append(masked - plain)
            times = f"{plain:7.3f}  {masked:8.3f}  {extras[-1]:7.3f}"
            print(
                f"{devices:7}  {name:8}  {times}  {extras[-1] / extras[0]:14.1f}x  {error:13.1e}", flush=True
            )


if __name__ == "__main__":
    main()
