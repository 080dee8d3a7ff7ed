"""Watching from outside a run: its history for other tools, the cloud's live page, and Prometheus."""

import json
import ssl
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tierfed.api.asking import Location
from tierfed.core.errors import InputError
from tierfed.core.events import RoundEnded, Started
from tierfed.core.job import validated
from tierfed.core.runs import RunFolder
from tierfed.core.watch_options import TrackOptions


def track(run: Location, **options: Any) -> None:
    """Write a finished or fetched run's history under the folder `tensorboard`, or to the URI `mlflow`."""
    from tierfed.report.live.trackers import Tracking

    places, folder = validated(TrackOptions, options), RunFolder(run)
    if not (places.tensorboard or places.mlflow):
        raise InputError("Say where the history goes: give tensorboard, mlflow or both.")
    summary = folder.summary()
    tracking = Tracking(places, folder.job(), folder)
    tracking.listen(Started(summary["description"], summary["rounds"], 0))
    for record in folder.history():
        tracking.listen(RoundEnded(record))
    if failures := tracking.close(summary):
        raise failures[0]


def live_link(federation: Location) -> dict[str, Any]:
    """A `link` that signs one browser in within so many `seconds`, and a self-signed cloud's `fingerprint`."""
    from tierfed.deploy.members.operator import Operator

    with Operator(federation) as operator:
        ticket: dict[str, Any] = json.loads(operator.request("POST", "/v1/live/tickets"))
        return {"link": operator.keyring.cloud.removeprefix("web+") + ticket.pop("path"), **ticket}


def sign_all_out(federation: Location) -> None:
    from tierfed.deploy.members.operator import Operator

    with Operator(federation) as operator:
        operator.request("DELETE", "/v1/live/tickets")


def prometheus(federation: Location, out: Location, seconds: float) -> list[str]:
    """Write a Prometheus configuration for the cloud and each edge, with their tokens. Returns their names."""
    from tierfed.deploy.members.operator import Operator
    from tierfed.deploy.trust import tls
    from tierfed.deploy.trust.files import write_private
    from tierfed.deploy.watching import tokens

    with Operator(federation) as operator:
        keyring, sites = operator.keyring, operator.overview(0)["edges"]
    if (folder := Path(out).resolve()).is_file():
        raise InputError(f"{out} is a file. Name a folder for the configuration and its tokens.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root,) = tls.client_context(keyring.root.public_bytes_raw()).get_ca_certs(binary_form=True)
    write_private(folder / "root.crt", ssl.DER_cert_to_PEM_cert(root).encode())
    scrapes = []
    for site in sites:
        token = f"token-{site['id']}"
        write_private(folder / token, tokens.issue(keyring, site["id"], time.time() + seconds).encode())
        url = urlsplit(site["address"].removeprefix("web+"))
        pinned = {"ca_file": "root.crt", "server_name": tls.server_name(site["id"])}
        scrapes.append(
            {
                "job_name": f"tierfed-edge-{site['id']}" if site["id"] else "tierfed-cloud",
                "scheme": url.scheme,
                "metrics_path": f"{url.path}/metrics",
                "authorization": {"credentials_file": token},
                "tls_config": {} if site["address"].startswith("web+") else pinned,
                "static_configs": [{"targets": [url.netloc], "labels": {"server": site["name"]}}],
            }
        )
    configuration = {"global": {"scrape_interval": "15s"}, "scrape_configs": scrapes}
    # JSON is YAML, and keeps names as text.
    write_private(folder / "prometheus.yml", json.dumps(configuration, indent=2, ensure_ascii=False).encode())
    return [site["name"] for site in sites]
