"""Alibaba's GPU cluster trace of 2023 (Weng and others): a list of nodes, and one of pods with their requests."""

from pathlib import Path

import numpy as np

from tierfed.core.data_options import ReadOptions
from tierfed.core.errors import InputError
from tierfed.placement.records import MOST_HOSTS, MOST_TASKS, Hosts, Tasks
from tierfed.placement.tables import Sheet, using_requests

NODE_COLUMNS = ("cpu_milli", "memory_mib", "gpu")
POD_COLUMNS = (
    "cpu_milli",
    "memory_mib",
    "num_gpu",
    "gpu_milli",
    "creation_time",
    "scheduled_time",
    "deletion_time",
)


def read_nodes(path: Path, options: ReadOptions) -> Hosts:
    sheet = Sheet(path, "the nodes", options, NODE_COLUMNS, ("sn",), MOST_HOSTS)
    cpu, memory = (sheet.amounts(name, positive=True) for name in NODE_COLUMNS[:2])
    unstated = np.full(len(sheet), np.inf)
    capacity = np.column_stack([cpu / 1000, memory / 1024, unstated, unstated, sheet.amounts("gpu", 0)])
    return Hosts.idle(sheet.names("sn"), capacity)


def read_pods(path: Path, options: ReadOptions, notices: list[str]) -> Tasks:
    sheet = Sheet(path, "the pods", options, POD_COLUMNS, ("name", "qos"), MOST_TASKS)
    cpu, memory, gpus, milli, created = (sheet.amounts(name) for name in POD_COLUMNS[:5])
    duration = sheet.amounts("deletion_time", np.nan) - sheet.amounts("scheduled_time", np.nan)
    nothing = np.zeros(len(sheet))
    request = np.column_stack([cpu / 1000, memory / 1024, nothing, nothing, gpus * milli / 1000])
    if not len(ran := np.flatnonzero(duration > 0)):
        raise InputError(f"No pod in {path} ever ran. Check that the file is complete.")
    notices.append(
        f"The trace records only requests, so pods are taken to use them. {len(sheet) - len(ran):,} pods that never "
        "ran are left out."
    )
    return using_requests(sheet.names("name"), request, created, duration, sheet.coded("qos")[0]).take(ran)
