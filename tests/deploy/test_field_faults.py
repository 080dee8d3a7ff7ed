"""Short forms of the fault scenarios. `benchmarks/faults.py` runs them in full."""

import os
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the faults are made with Linux's tools", allow_module_level=True)

from deploy import namespaces, scenarios
from deploy.rig import Rig


def test_one_federation_bears_kills_full_disks_and_the_loss_of_a_device_and_an_edge(tmp_path):
    """They share one job, since starting it is most of the cost."""
    with Rig(tmp_path) as rig, scenarios.job(rig.populate(north=4, south=3)) as figures:
        for name in ("south", "cloud", "site7"):
            scenarios.full_disk(rig, name)
        scenarios.dead_device(rig, seed=0)
        scenarios.dead_edge(rig)
        scenarios.kills(rig, seed=0, count=3)
        scenarios.all_take_part(rig)
        rig.members["site2"].process.terminate()
        rig.until(lambda: rig.status().declined == {"site2": "it has left"})
    assert figures["acknowledged"] > 7 * 10


def test_a_job_finishes_through_packet_loss_and_a_partition(tmp_path):
    if reason := namespaces.missing():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    assert scenarios.bad_network(tmp_path, lossy_rounds=1, cut_seconds=0, edges=1)["cut"]


def test_the_processes_engine_gives_the_local_model(tmp_path):
    found, expected = scenarios.same_as_local(tmp_path, 4, edges=2, aggregation="plain", rounds=4)["accuracy"]
    assert found == pytest.approx(expected, abs=0.01)


def test_a_killed_private_run_leaves_nothing_running_and_resumes_with_its_ledger(tmp_path):
    assert scenarios.killed_engine(tmp_path, everyone=False, epsilon=3)["processes that ended"] >= 4
