"""Reading histories and published traces."""

import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from tierfed import InputError
from tierfed.placement import read_trace
from tierfed.placement.options import ReplayOptions

HEADER = (
    "Timestamp [ms];\tCPU cores;\tCPU capacity provisioned [MHZ];\tCPU usage [MHZ];\tCPU usage [%];\t"
    "Memory capacity provisioned [KB];\tMemory usage [KB];\tDisk read throughput [KB/s];\t"
    "Disk write throughput [KB/s];\tNetwork received throughput [KB/s];\tNetwork transmitted throughput [KB/s]\r\n"
)
RNG = np.random.default_rng


def plain(folder, **tables):
    usual = {
        "hosts": "host,cpu,memory\na,8,32\n",
        "tasks": "task,arrival,duration,cpu,memory\nx,100,400,2,4\n",
    }
    for name, text in (usual | tables).items():
        (folder / f"{name}.csv").write_text(text)
    return folder


@pytest.fixture
def machines(tmp_path):
    """Machine n reads n MB/s from disk, and its writes tell the time."""
    (folder := tmp_path / "fastStorage" / "2013-8").mkdir(parents=True)
    for n in range(10):
        lines = []
        for step in range(200):
            cores = 0 if 50 <= step < 60 else 2 if step < 150 else 4
            cells = [
                1376314846 + 300 * step,
                cores,
                cores * 2600.0,
                1.0,
                105.5,
                "6.7108864E7",
                1048576.0,
                1000.0 * n,
            ]
            lines += [";\t".join(map(str, [*cells, 1000.0 * step, 0.2, 0.0])) + "\r\n"] * (1 + (step == 7))
        (folder / f"{n}.csv").write_text(HEADER + "".join(lines), newline="")
    return folder.parent


def test_bitbrains_parts_share_no_machine_and_no_moment_and_its_oddities_are_handled(machines):
    trace, seen = read_trace(machines), {}
    for part in ("train", "validation", "test"):
        tasks = trace.tasks(part, 300, RNG(0))
        slices = [tasks.samples[a : a + n] for a, n in zip(tasks.first, tasks.count, strict=True)]
        for request, rows in zip(tasks.request, slices, strict=True):
            assert request[1] == 64 and (rows[:, 0] == request[0]).all() and (rows[:, 1] == 1).all()
            assert np.ptp(rows[:, 2]) == 0 and np.diff(rows[:, 3]) == pytest.approx(1, abs=1e-3)
        rows = np.concatenate(slices).round()
        seen[part] = set(rows[:, 2]), rows[:, 3].min(), rows[:, 3].max()
        assert not set(rows[:, 3]) & set(range(50, 60))
    assert (
        sum(len(part[0]) for part in seen.values())
        == len(set().union(*(part[0] for part in seen.values())))
        == 10
    )
    assert seen["train"][2] < seen["validation"][1] <= seen["validation"][2] < seen["test"][1]


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_or_a_folder_that_holds_one_reads_as_its_files(machines, tmp_path, form):
    archive = shutil.make_archive(tmp_path / "download" / "trace", form, machines)
    assert (
        read_trace(archive).digest == read_trace(tmp_path / "download").digest == read_trace(machines).digest
    )


def test_an_archive_cannot_write_elsewhere_or_fill_the_disk(tmp_path):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        for name in ("hosts", "tasks"):
            archive.add(plain(tmp_path) / f"{name}.csv", f"../../{tmp_path}/out/{name}.csv")
    assert read_trace(tmp_path / "odd.tar").hosts.names == ["a"] and not (tmp_path / "out").exists()
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("tasks.csv", bytes(2**22))
    with pytest.raises(InputError, match="unpacks to too much"):
        read_trace(tmp_path / "bomb.zip")


def test_usage_is_spread_by_its_times_and_what_is_absent_is_taken_as_requested(tmp_path):
    tasks = (
        "Task;Arrival;Duration;CPU;Memory\nx;2024-01-31 10:00:00;400;2;4\ny;2024-01-31 10:01:00;50;0,5;1\n"
    )
    trace = read_trace(
        plain(tmp_path, tasks=tasks, usage="task,time,cpu\nx,1300,2\nx,1000,0.5\nx,1010,1\nx,1100,1.5\n")
    )
    found = trace.tasks("all", None, RNG(0))
    assert found.arrival.tolist() == [0, 60] and "1 tasks have no usage" in trace.notices[0]
    assert found.use(0, np.array([50.0, 150, 250, 350, 400]))[:, :2].tolist() == [
        [1, 4],
        [1.5, 4],
        [1.5, 4],
        [2, 4],
        [0, 0],
    ]
    assert found.use(1, np.zeros(1))[0, :2].tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"hosts": "host,cpu,memory\na,8,32\na,4,8\n"}, "the host 'a' 2 times"),
        ({"hosts": "host,cpu,memory\na,0,32\n"}, "row 2, column 'cpu': the amount must be above 0"),
        ({"hosts": "host,cpu,memory\na,8,32\nb,8,\n"}, "row 3, column 'memory': the amount is missing"),
        ({"hosts": "host,cpu,memory\na,8,lots\n"}, "is not a number"),
        ({"hosts": "host,cpu,memory,gpus\na,8,32,1\n"}, "Name it 'gpu'"),
        ({"hosts": "host,cpu,memory\n"}, "has 0 rows"),
        ({"tasks": "task,arrival,duration,cpu,memory\nx,1,5,-2,4\n"}, "negative"),
        ({"tasks": "task,arrival,cpu,memory\nx,1,2,4\n"}, "no column 'duration'"),
        ({"hosts": "host,cpu,memory,cpu_alocated\na,8,32,1\n"}, "Name it 'cpu_allocated'"),
        ({"usage": "task,cpu,disk\nx,1,1\n"}, "Name it 'disk_read'"),
        ({"hosts": "host,cpu,memory\na,8,32\nTotal,8,32\n"}, "is a total"),
        ({"tasks": "task,arrival,duration,cpu,memory\nx,45322.4,5,2,4\ny,45323.1,5,2,4\n"}, "count of days"),
        ({"usage": "task,cpu\nz,1\n"}, "no such task"),
    ],
)
def test_a_wrong_table_is_refused_with_the_place(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        read_trace(plain(tmp_path, **tables))


def test_pacing_reaches_the_load_and_scaling_doubles_both_request_and_use(machines):
    trace = read_trace(machines)
    hosts, tasks = trace.workload("test", ReplayOptions(load=0.7))
    doubled = trace.workload("test", ReplayOptions(load=0.7, cpu_scale=2))[1]
    asked = tasks.duration @ tasks.request[:, 1] / tasks.arrival.max()
    assert len(hosts) == 32 and asked / hosts.limit[:, 1].sum() == pytest.approx(0.7, rel=0.02)
    assert (doubled.arrival == tasks.arrival).all() and (
        doubled.request == tasks.request * [2, 1, 1, 1, 1]
    ).all()
    assert (doubled.samples == tasks.samples * [2, 1, 1, 1, 1, 1]).all()


def test_alibaba_as_published(public_data):
    trace = read_trace(public_data / "alibaba-openb")
    train, test, whole = (trace.tasks(part, None, RNG(0)) for part in ("train", "test", "all"))
    assert (len(trace.hosts), trace.hosts.capacity[:, 4].sum(), len(whole)) == (1523, 6212, 8152 - 897)
    assert whole.request[1].tolist() == [6, 12, 0, 0, 0.46] and train.arrival.max() < test.arrival.min()
    assert read_trace(sorted((public_data / "alibaba-openb").glob("*.csv"))).digest == trace.digest
