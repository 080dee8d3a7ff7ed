"""`train(live=True)`, seen through HTTP and in Chromium."""

import json
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
from reference import flat, fleet, mlp
from watching.viewer import HOSTILE, fetch, tab

import tierfed
from tierfed.core.events import Notice, RoundEnded, Started
from tierfed.report.live.watch import pages


@pytest.fixture(autouse=True)
def no_page_left():
    yield
    while pages:
        pages.pop().close()


def scene(query=""):
    status, _, body = fetch(pages[0].link, f"/live/scene{query}", authorization=f"Bearer {pages[0].token}")
    assert status == 200
    return json.loads(body)


def train(data=None, **options):
    return tierfed.train(data or fleet(), model=mlp(), executor="eager", **{"rounds": 3, "lr": 0.1} | options)


def test_watching_changes_neither_the_result_nor_the_events_nor_the_stored_job(tmp_path):
    events = []
    watched = train(live=True, on_event=events.append, out=tmp_path / "run", tensorboard=tmp_path / "logs")
    assert np.array_equal(flat(watched.model), flat(train().model))
    assert events[0] == Notice(f"Watch this run at {pages[0].link}")
    assert {type(event) for event in events} == {Notice, Started, RoundEnded}
    assert not any(word in (tmp_path / "run/job.toml").read_text() for word in ("live", "tensorboard"))
    last = scene()
    assert (last["job"]["state"], last["job"]["round"], last["last"]) == ("done", 3, True)
    assert [value for _, value in last["curves"]["loss"]] == pytest.approx(
        [r["loss"] for r in watched.history]
    )
    assert last["traffic"]["device_up"] == watched.summary["cost"]["bytes_up"]


def test_a_resumed_run_may_be_watched_and_shows_its_earlier_rounds(tmp_path):
    def stop(event):
        if isinstance(event, RoundEnded) and event.record["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "run", rounds=5, epsilon=3, live=True, on_event=stop)
    stopped = scene()
    assert stopped["job"]["state"] == "failed" and stopped["privacy"]["epsilon"] == 3
    result = tierfed.train(fleet(), model=mlp(), resume=tmp_path / "run", live=True, live_port=pages[0].port)
    assert [number for number, _ in scene()["curves"]["devices"]] == [1, 2, 3, 4, 5]
    assert stopped["privacy"]["spent"] < scene()["privacy"]["spent"] == result.summary["privacy"]["epsilon"]


def test_only_the_holder_of_the_link_on_this_machine_can_read_it():
    train(live=True)
    link, token = pages[0].link, f"Bearer {pages[0].token}"
    assert pages[0].socket.getsockname()[0] == "127.0.0.1"
    for wrong in ({}, {"authorization": token[:-1]}, {"authorization": "Bearer é"}, {"cookie": token}):
        assert fetch(link, "/live/scene", **wrong)[0] == 401
    for host in ("evil.example", "127.0.0.1.evil.example", f"localhost@evil.example:{pages[0].port}", ""):
        assert fetch(link, "/live/scene", authorization=token, host=host)[0] == 403
    assert fetch(link, "/live/scene", authorization=token, host="localhost:9000")[0] == 200
    for path in ("/live/static/../page.py", "/live/static/%2e%2e/page.py", "/live/static//etc/passwd"):
        assert fetch(link, path)[0] == 404
    status, headers, _ = fetch(link, "/live/scene", "OPTIONS", origin="http://evil.example")
    assert status == 501 and "access-control-allow-origin" not in headers
    assert "default-src 'none'" in fetch(link, "/live")[1]["content-security-policy"]
    roster = scene()["roster"]
    assert len(roster["names"]) == 3 and "names" not in scene(f"?roster={roster['version']}")["roster"]


def test_a_port_in_use_is_refused_before_any_work(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(tierfed.InputError, match="Cannot listen"),
    ):
        train(live=True, live_port=taken.getsockname()[1], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(tierfed.InputError, match="Add live"):
        train(live_port=9000)


def test_the_page_follows_a_run_and_keeps_names_as_text(browser, tmp_path):
    import polars as pl

    rng, names = np.random.default_rng(0), [HOSTILE, *(f"site {number}" for number in range(11))]
    x, sites = rng.normal(size=(7777, 2)), rng.choice(names, 7777)
    label = pl.Series(np.where(x.sum(1) > 0, "on", "off")).scatter(range(613), None)
    pl.DataFrame(x, schema=["a", "b"]).with_columns(site=sites, y=label).write_csv(tmp_path / "all.csv")
    told, seen = [], []

    def look(event):
        told.append(event)
        if isinstance(event, RoundEnded) and event.record["round"] == 2:
            with tab(browser, pages[0].link) as page:
                page.get_by_text("2 of 6").wait_for()
                seen.append(
                    (page.inner_text("#state"), page.inner_text("#link"), urlsplit(page.url).fragment)
                )
                page.reload()
                page.get_by_text("2 of 6").wait_for()

    options = {"label": "y", "partition": "by:site", "edges": 3, "churn": 0.5, "rounds": 6, "model": "linear"}
    tierfed.train(tmp_path / "all.csv", live=True, on_event=look, **options)
    assert seen == [("Running", "Live", "")]
    assert any(isinstance(event, Notice) and "613" in event.text for event in told)
    assert scene()["job"]["notices"] == []
    assert {entry["event"] for entry in scene()["log"]} == {"started", "joined", "left", "moved"}
    assert sum(edge["devices"] for edge in scene()["edges"]) == scene()["devices"]["present"] == 10

    for width, scheme in ((1360, "light"), (360, "dark")):
        with tab(
            browser, pages[0].link, viewport={"width": width, "height": 800}, color_scheme=scheme
        ) as page:
            page.get_by_text("6 of 6").wait_for()
            page.fill("#search", "<IMG")
            assert page.locator("#devices td:first-child").all_inner_texts() == [HOSTILE]
            assert page.locator("main img").count() == 0
            page.locator("#charts polyline").first.wait_for()
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            painted = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
            while not page.locator("#ground").evaluate(painted):
                page.wait_for_timeout(50)
    with tab(browser, pages[0].link.partition("#")[0]) as page:
        page.get_by_text("Open the whole link").wait_for()
        assert page.locator("main").is_hidden()


def test_the_processes_engine_shows_its_own_cloud_and_its_offer_holds_no_watching(tmp_path):
    offers = []

    def look(event):
        if isinstance(event, Started):
            offers.extend(path.read_text() for path in tmp_path.rglob("offer"))

    places = {"out": tmp_path / "run", "tensorboard": tmp_path / "logs"}
    tierfed.train(fleet(), model=mlp(), rounds=2, engine="processes", live=True, on_event=look, **places)
    assert offers and not any("tensorboard" in offer or "live" in offer for offer in offers)
    last = scene()
    assert (last["job"]["state"], last["job"]["aggregation"], last["job"]["round"]) == ("done", "masked", 2)
    assert last["devices"]["present"] == 3 and last["traffic"]["device_up"] > 0
    assert [entry["event"] for entry in last["log"]].count("joined") == 3
