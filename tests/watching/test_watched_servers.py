"""The cloud's page and login, and both servers' metrics, health and logs."""

import contextlib
import hashlib
import json
import ssl
import subprocess
import threading
import time
from urllib.parse import urlencode, urlsplit

import pytest
import services
from click.testing import CliRunner
from deploy.field import COMMAND, InThread
from deploy.rig import until
from programs import free_port, program
from reference import fleet, mlp
from watching.viewer import HOSTILE, fetch, tab

import tierfed
from tierfed.api.watching import live_link
from tierfed.cli.main import cli
from tierfed.deploy.jobs.servers import cloud_server, edge_server
from tierfed.deploy.members.founding import init, replace_operator
from tierfed.deploy.members.membership import Membership
from tierfed.deploy.members.operator import Operator
from tierfed.deploy.trust.secret import pack
from tierfed.deploy.watching import tokens
from tierfed.report.live import cloud as login
from tierfed.report.live.loopback import LoopbackPage, asking

NEAR_NORTH = ["60.37,10.41", "60.53,10.29", "60.19,10.83"]


class Site(contextlib.ExitStack):
    def __init__(self, base, stores=None):
        super().__init__()
        self.base, self.folder, self.stores = base, base / "federation", vars_of(stores)
        init(self.folder, **({"stores": stores} if stores else {}))
        self.cloud = self.serve(
            lambda: cloud_server(self.folder, port=0, extensions=[login.ROUTES], **self.stores)
        )
        self.operator = self.enter_context(Operator(self.folder))

    def serve(self, make):
        self.callback((server := InThread(None, make)).kill)
        return server

    def edge(self, name, position):
        (code,) = self.operator.invite(edge=True, name=name)
        return self.serve(lambda: edge_server(self.base / name, code, port=0, position=position))

    def command(self, *words):
        return CliRunner().invoke(cli, [*map(str, words), "--federation", str(self.folder)])

    def link(self):
        return self.command("live").stdout.strip()

    def sign_in(self, link=None, at=None):
        ticket = (link or self.link()).partition("#ticket=")[2]
        status, headers, _ = fetch(at or self.cloud.address, "/live/session", "POST", ticket)
        return status, headers["set-cookie"]

    def look(self, cookie, at=None):
        return fetch(at or self.cloud.address, "/live/scene", cookie="a=b; " + cookie.partition(";")[0])

    def scene(self):
        return json.loads(self.operator.request("GET", "/v1/live", timeout=120, patience=120))

    def bearer(self, server, seconds=3600):
        return f"Bearer {tokens.issue(self.operator.keyring, server.id, time.time() + seconds)}"


def vars_of(stores):
    return {"database": stores.database, "blobs": stores.blobs} if stores else {}


def take_part(*arguments, **options):
    with contextlib.suppress(tierfed.TierfedError):
        tierfed.device(*arguments, **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two edges, and three devices that have finished a private job which a fourth declined."""
    with Site(base := tmp_path_factory.mktemp("watched")) as site, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIERFED_HOME", str(base / "home"))
        site.north, site.south = site.edge("north", "60,10"), site.edge("south", "40,10")
        threads, rules = [], [{}, {}, {}, {"max_epsilon": 0.5}]
        data, names, site.spent = fleet((211, 223, 227, 229)), [HOSTILE, "b", "c", "strict"], []
        for number, (name, position) in enumerate(zip(names, [*NEAR_NORTH, "40.77,10.61"], strict=True)):
            options = {
                "home": base / f"device{number}",
                "position": position,
                "jobs": 1,
                "say": len,
                **rules[number],
            }
            arguments = site.operator.invite(name=name)[0], data[number]
            threads.append(threading.Thread(target=take_part, args=arguments, kwargs=options, daemon=True))
            threads[-1].start()
        until(lambda: site.scene()["devices"]["present"] == 4)
        site.before = site.scene()
        site.job = tierfed.Federation(site.folder).submit(
            data[0], model=mlp(), rounds=4, epsilon=3, devices=3
        )

        def ended():
            time.sleep(0.1)
            site.spent.append(((now := site.scene())["privacy"] or {"spent": 0})["spent"])
            return now["job"] and now["job"]["state"] == "done"

        until(ended)
        yield site
        site.operator.revoke("strict")  # Nothing else ends a device that takes no job.
        for thread in threads:
            thread.join(60)
            assert not thread.is_alive()


def test_the_scene_agrees_with_status_and_holds_no_position_of_a_device(site):
    status, scene, before = tierfed.Federation(site.folder).status(), site.scene(), site.before
    assert before["job"] is None and before["roster"]["names"] == [HOSTILE, "b", "c", "strict"]
    assert before["devices"]["edge"] == [site.north.id] * 3 + [site.south.id]
    assert {key: scene["job"][key] for key in ("id", "state", "round", "description")}.items() <= status[
        "jobs"
    ][0].items()
    assert [(edge["name"], edge["position"]) for edge in scene["edges"]] == [
        (edge["name"], edge["position"]) for edge in status["edges"]
    ]
    for degrees in ",".join([*NEAR_NORTH, "40.77,10.61"]).split(","):
        assert not any(
            degrees in json.dumps(one[part]) for one in (before, scene) for part in ("edges", "clusters")
        )
    assert before["devices"].keys() == {"present", "enrolled", "edge", "doing"}
    summary = tierfed.Federation(site.folder).fetch(model=mlp()).summary
    assert site.spent == sorted(site.spent) and site.spent[-1] == summary["privacy"]["epsilon"]
    assert scene["traffic"]["device_up"] == summary["cost"]["bytes_up"]


def test_a_link_signs_one_browser_in_until_it_signs_out(site, browser):
    with tab(browser, link := site.link()) as page:
        page.get_by_text("4 of 4", exact=True).first.wait_for()
        assert "ticket" not in page.url and page.evaluate("document.cookie") == ""
        assert (
            page.locator("#devices bdi").get_by_text(HOSTILE).count() == 1
            and not page.locator("main img").count()
        )
        assert "ε" in page.inner_text("#figures") and site.job in page.inner_text("#jobs")
        with tab(browser, link) as other:
            other.get_by_text("has been used, or has expired").wait_for()
        page.locator("#refusals").get_by_text("has been used").wait_for()
        (cookie,) = page.context.cookies()
        assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Strict")
        page.click("#sign-out")
        page.get_by_text("has signed out").wait_for()
    assert site.look(f"{cookie['name']}={cookie['value']}")[0] == 401


def test_tickets_and_cookies_expire_and_do_not_stand_for_each_other(site, monkeypatch):
    link, (_, cookie) = site.link(), site.sign_in()
    assert site.look(cookie)[0] == 200 and site.look("")[0] == 401
    assert site.look(f"{login.COOKIE}={link.partition('=')[2]}")[0] == 401
    assert site.sign_in("#ticket=" + cookie.partition(";")[0].partition("=")[2])[0] == 401
    assert site.command("live", "--sign-out").exit_code == 0
    assert site.look(cookie)[0] == site.sign_in(link)[0] == 401
    monkeypatch.setitem(login.LASTS, "cookie", -1)
    assert site.look(site.sign_in()[1])[0] == 401
    monkeypatch.setitem(login.LASTS, "ticket", -1)
    assert site.sign_in()[0] == 401


def test_browsers_get_the_printed_certificate_or_the_operators_own(site):
    from tierfed.deploy.trust.browsers import _self_signed

    def shown():
        url = urlsplit(site.cloud.address)
        return ssl.get_server_certificate((url.hostname, url.port))

    assert (
        hashlib.sha256(ssl.PEM_cert_to_DER_cert(usual := shown())).hexdigest() in site.command("live").stderr
    )
    (own := site.folder / "cloud/browser.pem").write_bytes(_self_signed(b"another key"))
    assert shown() in own.read_text() and "self-signed" not in site.command("live").stderr
    own.write_text("damaged")
    assert shown() == usual
    own.unlink()


def test_the_page_can_be_relayed_to_loopback(site):
    with LoopbackPage(asking(site.operator)) as page:
        token = f"Bearer {page.token}"
        assert json.loads(fetch(page.link, "/live/scene", authorization=token)[2])["job"]["id"] == site.job
        assert fetch(page.link, "/live/scene?job=0123456789abcdef", authorization=token)[0] == 404


def test_metrics_need_an_operators_token_for_that_server(site, tmp_path):
    with Membership(tmp_path, site.operator.invite()[0]) as device:
        forged = f"Bearer {tokens.issue(device.keyring, site.cloud.id, time.time() + 60)}"
    good = site.bearer(site.cloud)
    altered = good[:25] + ("A" if good[25] != "A" else "B") + good[26:]
    for token in (
        "",
        "Bearer metrics1_é",
        good[:-8],
        altered,
        forged,
        site.bearer(site.north),
        site.bearer(site.cloud, -5),
    ):
        assert fetch(site.cloud.address, "/metrics", authorization=token)[0] == 401
    assert fetch(site.north.address, "/metrics", authorization=good)[0] == 401
    for number in range(20):
        fetch(site.cloud.address, f"/stray/{number}")
        fetch(site.cloud.address, f"/live/static/{number}.js")
    text = fetch(site.cloud.address, "/metrics", authorization=good)[2].decode()
    assert 'tierfed_requests_total{error="not-found",route="other",status="404"} 20.0' in text
    assert not any(word in text for word in ("stray", site.job, "strict", "img", "north"))
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert checked.returncode == 0, checked.stderr


def test_prometheus_scrapes_every_server_with_the_written_configuration(site, tmp_path):
    assert site.command("prometheus", tmp_path / "scrape").exit_code == 0
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "scrape").iterdir()} == {0}
    path, address = tmp_path / "scrape/prometheus.yml", f"127.0.0.1:{free_port()}"
    path.write_text(path.read_text().replace('"15s"', '"1s"'))
    flags = [
        f"--config.file={path}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        time.sleep(0.2)
        with contextlib.suppress(OSError, ValueError):
            found = json.loads(
                fetch(f"http://{address}", "/api/v1/query?" + urlencode({"query": expression}))[2]
            )
            return {one["metric"]["server"]: float(one["value"][1]) for one in found["data"]["result"]}

    with subprocess.Popen([program("prometheus"), *flags], stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: query("up") == {"cloud": 1, "north": 1, "south": 1}, explain=lambda: query("up"))
            assert query("tierfed_job_round") == {"cloud": 4}
            assert query('tierfed_job_state{state="done"}') == {"cloud": 1}
            assert query("tierfed_job_epsilon_spent") == {"cloud": site.spent[-1]}
            assert query("tierfed_edge_devices").keys() == {"north", "south"}
        finally:
            server.kill()


def test_replacing_the_operator_ends_its_links_cookies_and_tokens(tmp_path):
    with Site(tmp_path) as site:
        edge, link, (_, cookie) = site.edge("north", None), site.link(), site.sign_in()
        bearers = {server.address: site.bearer(server) for server in (site.cloud, edge)}

        def answers():
            return {
                site.look(cookie)[0],
                *(fetch(at, "/metrics", authorization=b)[0] for at, b in bearers.items()),
            }

        assert answers() == {200}
        replace_operator(site.folder)
        until(lambda: time.sleep(0.2) or answers() == {403})
        assert site.sign_in(link)[0] == 403 and site.look(site.sign_in()[1])[0] == 200
        until(lambda: site.sign_in("#ticket=guess")[0] == 429)
        assert site.sign_in()[0] == 200


def test_any_replica_takes_any_step_and_is_unready_without_its_store(tmp_path):
    with Site(tmp_path, services.shared()) as site:
        keys, where = tmp_path / "keys", {"port": free_port(), "address": site.cloud.address}
        keys.write_text(pack(site.folder / "cloud"))
        site.serve(lambda: cloud_server("", keys=keys, extensions=[login.ROUTES], **where, **site.stores))
        replica, link = f"https://127.0.0.1:{where['port']}", site.link()
        _, cookie = site.sign_in(link, replica)
        assert site.look(cookie)[0] == site.look(cookie, replica)[0] == 200 and site.sign_in(link)[0] == 401
        assert fetch(replica, "/readyz")[0] == 200
        with services.postgres().outage():
            status, _, body = fetch(replica, "/readyz")
            assert status == 503 and b"127.0.0.1" not in body and fetch(replica, "/healthz")[0] == 200
        until(lambda: fetch(replica, "/readyz")[0] == 200)


def test_the_cloud_command_serves_the_page_and_logs_json(tmp_path):
    init(folder := tmp_path / "federation")
    flags = ["--federation", folder, "--port", "0", "--log-format", "json", "--log-level", "debug"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "cloud", *flags], **pipes) as cloud:
        try:
            address = cloud.stdout.readline().split()[-1]
            with Operator(folder) as operator:
                (code,) = operator.invite(name=HOSTILE)
                ticket = json.loads(operator.request("POST", "/v1/live/tickets"))["path"].partition("=")[2]
            with Membership(tmp_path / "device", code) as device:
                device.join()
            cookie = fetch(address, "/live/session", "POST", ticket)[1]["set-cookie"].partition(";")[0]
            assert fetch(address, "/live/scene?job=", cookie=cookie)[0] == fetch(address, "/live")[0] == 200
        finally:
            cloud.kill()
        log = cloud.stderr.read()
    lines = [json.loads(line) for line in log.splitlines()]
    assert any((line.get("event"), line.get("who")) == ("joined", HOSTILE) for line in lines)
    assert any((line.get("path"), line.get("status")) == ("/live/scene", 200) for line in lines)
    assert not any(secret in log for secret in (code, ticket, cookie.partition("=")[2]))


def test_a_cloud_that_is_a_fresh_function_for_every_request_serves_the_page(tmp_path, browser):
    from deploy.scaled import Functions

    with Functions(tmp_path, "google", "fresh") as site, tab(browser, live_link(site.folder)["link"]) as page:
        page.get_by_text("No job yet").wait_for()
        page.locator("#log").get_by_text("signed in").wait_for()
