"""The replay, its policies and its features, against plain versions and worked examples."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from tierfed.placement import FEATURES
from tierfed.placement.comparison import category_scores
from tierfed.placement.features import features
from tierfed.placement.headroom import Headroom
from tierfed.placement.hindsight import Hindsight
from tierfed.placement.policies import RULES, Bound, Learned
from tierfed.placement.pool import Pool
from tierfed.placement.records import Hosts
from tierfed.placement.scorer import Scorer
from tierfed.placement.simulation import Simulation
from tierfed.placement.tables import using_requests

SEEDS = st.integers(0, 2**32)


def hosts_of(*sizes, overcommit=1):
    capacity = np.array([(cpu, memory, np.inf, np.inf, 0) for cpu, memory in sizes], float)
    return Hosts.idle([f"h{n}" for n in range(len(sizes))], capacity, overcommit)


def tasks_of(*rows):
    """Each row is cores, GiB, arrival, duration and queue."""
    rows = np.array(rows, float)
    names, request = [f"t{n}" for n in range(len(rows))], np.pad(rows[:, :2], ((0, 0), (0, 3)))
    return using_requests(names, request, rows[:, 2], rows[:, 3], rows[:, 4].astype(int))


def random_scorer(rng):
    shapes = {
        "hidden.0": (32, 23),
        "hidden.1": (64, 32),
        "head": (1, 64),
        "category.0": (32, 8),
        "category.2": (4, 32),
    }
    state = {f"{name}.weight": rng.normal(size=(*shape, 1)) / 4 for name, shape in shapes.items()}
    state |= {f"{name}.bias": rng.normal(size=shape[0]) for name, shape in shapes.items()}
    return Scorer({name: values.astype(np.float32) for name, values in state.items()})


def random_case(rng, overcommit):
    capacity = rng.choice([2.0, 4, 8], (rng.integers(1, 6), 5))
    count = rng.integers(1, 30)
    request = rng.choice([0, 0.1, 0.7, 1, 3, 9], (count, 5), p=[0.2, 0.2, 0.2, 0.2, 0.18, 0.02])
    times = rng.integers(0, 600, count).astype(float), rng.integers(1, 900, count).astype(float)
    tasks = using_requests(list(map(str, range(count))), request, *times, rng.integers(3, size=count))
    return Hosts.idle(list("abcde")[: len(capacity)], capacity, overcommit), tasks


def replayed(name, hosts, tasks):
    return Simulation(RULES[name](Pool(hosts), tasks, 0)).run()


@given(SEEDS, st.sampled_from([*RULES, "learned", "bound"]), st.sampled_from([1, 2.5]))
def test_no_task_is_ever_put_where_it_does_not_fit_or_waits_when_it_would(seed, name, overcommit):
    hosts, tasks = random_case(rng := np.random.default_rng(seed), overcommit)
    parts = Pool(hosts), tasks, seed
    policy = (
        Learned(*parts, random_scorer(rng), 0.5)
        if name == "learned"
        else (RULES | {"bound": Bound})[name](*parts)
    )
    done = Simulation(policy).run()

    def fits(task, host, now):
        beside = (
            (done.hosts == host) & (done.starts <= now) & (now < done.ends) & (np.arange(len(tasks)) != task)
        )
        together = tasks.request[beside].sum(axis=0) + tasks.request[task]
        return (together <= hosts.limit[host] + 1e-6).all() and (
            tasks.request[task] <= hosts.capacity[host]
        ).all()

    for task, host in enumerate(done.hosts):
        assert (host >= 0) == (tasks.request[task] <= hosts.capacity).all(axis=1).any()
        if host >= 0:
            assert done.starts[task] >= tasks.arrival[task] and fits(task, host, done.starts[task])
            assert done.ends[task] - done.starts[task] >= tasks.duration[task] - 1e-6
            moments = [
                t for t in (tasks.arrival[task], *done.ends) if tasks.arrival[task] <= t < done.starts[task]
            ]
            assert not any(fits(task, other, now) for now in moments for other in range(len(hosts)))


@given(SEEDS)
def test_the_figures_are_those_of_a_plain_count(seed):
    hosts, tasks = random_case(np.random.default_rng(seed), 1)
    done, spreads = replayed("least-allocated", hosts, tasks), []
    for now in (times := done.curves["time"] + tasks.arrival.min()):
        running = (done.starts < now - 1e-9) & (now < done.ends - 1e-9)
        loads = [
            (tasks.request[running & (done.hosts == h), :2].sum(axis=0) / hosts.capacity[h, :2]).mean()
            for h in range(len(hosts))
        ]
        spreads.append(np.std(loads))
    # A reading that falls on an event may come before or after it.
    clear = np.array([not np.isclose(now, [*done.starts, *done.ends], rtol=0).any() for now in times])
    assert done.curves["imbalance"][clear] == pytest.approx(np.array(spreads)[clear], abs=1e-5)
    assert done.figures["overload"] == 0
    ended = np.isfinite(done.ends)
    assert (done.ends - done.starts)[ended] == pytest.approx(tasks.duration[ended])


def test_an_overloaded_host_slows_its_tasks_in_proportion():
    tasks = tasks_of((4, 1, 0, 1000, 0), (4, 1, 0, 1000, 0), (0, 0, 4000, 1, 0))
    done = replayed("fifo", hosts_of((4, 8), overcommit=2), tasks)
    assert done.ends[:2] == pytest.approx(2000, abs=41)  # Readings are 40 s apart.
    assert done.figures["overload"] == pytest.approx(0.5, abs=0.03)
    assert done.figures["throughput"] == pytest.approx(2 / 4000 * 3600)


@pytest.mark.parametrize(("name", "first"), [("fifo", 3), ("fair", 4), ("capacity", 3)])
def test_each_yarn_scheduler_serves_its_own_choice_of_queue(name, first):
    # Queue 0 holds most of the CPU but little memory, and queue 1 the reverse, though less of it.
    running = [(6, 1, 0, 1000, 0), (1, 4, 0, 1000, 1), (1, 1, 0, 100, 2)]
    done = replayed(name, hosts_of((8, 10)), tasks_of(*running, (1, 1, 1, 100, 0), (1, 1, 2, 100, 1)))
    assert done.starts[first] == 100 and done.starts[7 - first] == 200
    assert done.figures["mean_wait"] == pytest.approx(297 / 5)


def test_fifo_fills_a_host_at_one_heartbeat_and_the_others_go_round():
    hosts, burst = hosts_of(*[(8, 8)] * 4), tasks_of(*[(1, 1, 0, 100, 0)] * 4)
    assert [len(set(replayed(name, hosts, burst).hosts)) for name in ("fifo", "fair", "capacity")] == [
        1,
        4,
        4,
    ]


def test_least_used_reads_use_where_least_allocated_reads_requests():
    tasks = tasks_of((6, 6, 0, 900, 0), (2, 2, 1, 900, 0), (1, 1, 500, 100, 0))
    tasks = replace(tasks, samples=tasks.samples * np.array([[0.01], [1], [1]], np.float32))
    hosts = hosts_of((8, 8), (8, 8))
    assert replayed("least-used", hosts, tasks).hosts.tolist() == [0, 1, 0]
    assert replayed("least-allocated", hosts, tasks).hosts.tolist() == [0, 1, 1]


def test_a_policy_sees_nothing_of_what_a_task_will_use():
    hosts, tasks = random_case(rng := np.random.default_rng(3), 2.5)
    tasks, scorer = (
        replace(tasks, arrival=np.zeros(len(tasks)), request=tasks.request / 20),
        random_scorer(rng),
    )
    other = replace(tasks, samples=tasks.samples[::-1] * 3, duration=tasks.duration[::-1])
    first, second = (
        Simulation(Learned(Pool(hosts), each, 0, scorer, 0.1)).run().hosts for each in (tasks, other)
    )
    assert len(tasks) > 5 and first.tolist() == second.tolist()


@pytest.mark.parametrize(("headroom", "waits"), [(0, True), (0.1, False)])
def test_room_is_kept_for_a_large_task_that_has_come_before(headroom, waits):
    small = [(1, 1, 200 + n, 5000, 0) for n in range(12)]
    tasks = tasks_of((8, 8, 0, 100, 0), *small, (8, 8, 300, 100, 0))
    least_loaded = SimpleNamespace(score=lambda pool, request: (-pool.load, 0))
    done = Simulation(Learned(Pool(hosts_of(*[(8, 8)] * 4)), tasks, 0, least_loaded, headroom)).run()
    assert (done.starts[-1] > 300) == waits and (done.starts[:-1] == tasks.arrival[:-1]).all()


def test_kept_room_is_a_last_resort_and_is_given_up_when_its_task_stops_coming():
    pool, keeper = Pool(hosts_of((8, 8), (8, 8))), Headroom(0.1)
    large, small = np.array([[6.0, 6, 0, 0, 0], [1, 1, 0, 0, 0]])
    keeper.spare(pool, large, scores := np.array([0.0, 1]))
    pool.add(0, 4 * small)
    assert keeper.spare(pool, small, scores).argmax() == 1  # There is room for both.
    choices = [keeper.spare(pool, 3 * small, scores).argmax() for _ in range(1000)]
    assert set(choices[:990]) == {0} and choices[-1] == 1


def test_hindsight_is_the_change_in_the_spread_of_loads():
    hosts = hosts_of((8, 8), (16, 16), (32, 32))
    tasks = tasks_of((4, 4, 0, 100, 0), (2, 2, 0, 100, 0), (3, 3, 0, 100, 0))
    knowing = Hindsight(Pool(hosts), tasks)
    knowing.observe(np.array([0, 1]), np.array([0, 2]), np.zeros(2))
    loads = np.array([0.5, 0, 2 / 32])
    gaps = [((loads + np.eye(3)[h] * 3 / hosts.capacity[h, 0] - loads.mean()) ** 2).sum() for h in range(3)]
    assert knowing.costs(2, 1) == pytest.approx(np.array(gaps) - 3 * loads.var(), abs=1e-6)


@given(SEEDS)
def test_scores_depend_on_neither_the_order_nor_the_number_of_hosts(seed):
    hosts, tasks = random_case(rng := np.random.default_rng(seed), 2)
    hosts = replace(hosts, allocated=hosts.capacity * rng.random(), used=rng.random((len(hosts), 6)) * 3)
    order = rng.permutation(np.tile(np.arange(len(hosts)), 1100))
    many = Hosts(["h"] * len(order), hosts.capacity[order], hosts.allocated[order], hosts.used[order], 2)
    scorer, request = random_scorer(rng), tasks.request[0]
    x = features(Pool(hosts), request)
    assert x.shape == (len(FEATURES), len(hosts)) == (23, len(hosts)) and np.isfinite(x).all()
    assert scorer.score(Pool(many), request)[0] == pytest.approx(
        scorer.score(Pool(hosts), request)[0][order], abs=2e-3
    )


@given(SEEDS)
def test_category_scores_are_those_of_scikit_learn(seed):
    truth, guess = np.random.default_rng(seed).integers(4, size=(2, 9))
    expected = precision_recall_fscore_support(
        truth, guess, labels=np.unique(truth), average="macro", zero_division=0
    )
    assert [category_scores(truth, guess)[name] for name in ("precision", "recall", "f1")] == pytest.approx(
        expected[:3]
    )
