"""Centres in the field, and tasks on Ray."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rays import run_sealed

from tierfed import InputError, placement
from tierfed.deploy.jobs.servers import cloud_server, edge_server
from tierfed.deploy.members.founding import init
from tierfed.deploy.members.operator import Operator

CENTRES = ("north", "south", "east")
ON_RAY = """
import os, subprocess, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for cores in (2, 4):
    cluster.add_node(num_cpus=cores, memory=2**30, object_store_memory=80_000_000, include_dashboard=False)
subprocess.run([sys.executable, sys.argv[1], cluster.address, sys.argv[2]], check=True)
os._exit(0)  # The nodes end with the namespace.
"""


def test_centres_train_from_their_own_histories_and_keep_their_own_models(
    run, histories, brief_lessons, tmp_path
):
    init(federation := tmp_path / "federation")
    server, ready, said = cloud_server(federation, port=0), threading.Event(), []
    with ThreadPoolExecutor(2) as servers, contextlib.ExitStack() as stopping:
        servers.submit(server.run, ready.set)
        stopping.callback(server.stop)
        assert ready.wait(120)
        with Operator(federation) as operator:
            codes = {name: operator.invite(name=name)[0] for name in CENTRES}
            edge = edge_server(tmp_path / "edge", operator.invite(edge=True)[0], port=0)
        servers.submit(edge.run, lambda: None)
        stopping.callback(edge.stop)
        centres = [
            threading.Thread(
                target=placement.join,
                args=(code, histories[name]),
                kwargs={"home": tmp_path / name, "jobs": 1, "say": said.append},
                daemon=True,
            )
            for name, code in codes.items()
        ]
        for centre in centres:
            centre.start()
        options = {"rounds": 2, "key_bits": 2048, "personalize_epochs": 1}
        model = placement.train(federation=federation, init_from=run, out=tmp_path / "next", **options)
        for centre in centres:
            centre.join(120)
    assert (model.summary["aggregation"], model.summary["devices"], model.centres) == ("paillier", 3, []), (
        said
    )
    x = np.random.default_rng(0).normal(size=(23, 50)).astype(np.float32)
    scorers = [
        placement.Model.load(run).scorer(),
        model.scorer(),
        *(model.scorer(tmp_path / n) for n in CENTRES),
    ]
    assert len({scorer.answer(x)[0].tobytes() for scorer in scorers}) == 5
    own = placement.Placer(histories["north"] / "hosts.csv", tmp_path / "next", centre=tmp_path / "north")
    assert own.place("x", cpu=4, memory=4).policy == "learned"
    with pytest.raises(InputError, match="home of `place join`"):
        model.scorer("north")


def test_real_ray_tasks_run_on_the_chosen_nodes(run, examples):
    output = run_sealed("-c", ON_RAY, examples / "on_ray.py", run)
    ran = re.findall(r"task-\d was placed on (\w+) by learned, and ran on (\w+)", output)
    assert len(ran) == 8 and all(chosen == real for chosen, real in ran) and len(set(ran)) == 2
