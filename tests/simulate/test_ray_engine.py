import json
from pathlib import Path

import numpy as np
import pytest
from programs import free_port
from rays import run_sealed

import tierfed
from tierfed.data.fleet import Shards
from tierfed.simulate.cluster import _only


def scene(name, folder, **how):
    output = run_sealed(Path(__file__).with_name("ray_scenes.py"), name, folder, **how)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def test_its_own_ray_is_private_and_gives_the_model_of_one_process(tmp_path):
    found = scene("own_ray", tmp_path, private=False)
    assert found.pop("gap") < 1e-4
    assert found == {"listening": ["127.0.0.1"], "private": [True, True], "environment_kept": True}


def test_two_nodes_give_that_model_although_a_worker_is_killed_mid_round(tmp_path):
    found = scene("two_nodes", tmp_path)
    assert found.pop("gap") < 1e-5
    assert found.pop("processes") >= 3
    assert found == {"nodes": 2, "counted": [9] * 5}


def test_a_node_gets_only_its_own_devices_rows():
    shards = Shards(np.arange(9.0), np.arange(9), np.array([8, 0, 3, 1, 2, 7]), np.array([0, 2, 2, 5, 6]))
    own = _only(shards, np.array([0, 3]))
    assert own.x.tolist() == [8, 0, 7]
    assert [own.y[own.of(device)].tolist() for device in range(4)] == [[8, 0], [], [], [7]]


@pytest.mark.parametrize(("address", "words"), [("nonsense", "HOST:PORT"), (None, "No Ray answers")])
def test_a_wrong_address_is_named_at_once(address, words):
    data = [(np.ones((4, 2), np.float32), np.arange(4) % 2)] * 2
    with pytest.raises(tierfed.InputError, match=words):
        tierfed.train(data, engine="ray", ray_address=address or f"127.0.0.1:{free_port()}")
