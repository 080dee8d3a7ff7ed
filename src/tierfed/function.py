"""The cloud or an edge as a function. Its keys say which, and the environment holds all of its settings.

tierfed.function.handler       for AWS Lambda
tierfed.function.serve         for Google's functions-framework
python -m tierfed.function     the second, on $HOST and $PORT, as a container for Cloud Run or Knative
"""

import os
import sys
from typing import Any

from tierfed.core.errors import InputError, TierfedError
from tierfed.core.extras import needed
from tierfed.deploy.functions.instance import Instance, Settings
from tierfed.deploy.functions.platforms import answer_event, answer_flask

_THREADS = 16
_BOOT_FAILED = 3  # The status at which gunicorn stops, where it would otherwise start another worker.


def _page() -> list[Any]:
    from tierfed.report.live.cloud import ROUTES

    return [ROUTES]


_INSTANCE = Instance(_page)


def handler(event: dict[str, Any], context: object = None) -> dict[str, Any]:
    return answer_event(_INSTANCE.serve, event)


def serve(request: Any) -> Any:
    return answer_flask(_INSTANCE.serve, request)


def _run() -> None:
    Settings.from_environment()
    if not ((port := os.environ.get("PORT", "8080")).isdecimal() and int(port) < 2**16):
        raise InputError(f"PORT is {port[:20]!r}, which is not a port's number.")
    with needed("functions"):
        from functions_framework import create_app
        from gunicorn.app.base import BaseApplication  # type: ignore[import-untyped]

    app = create_app("serve", __file__, "http")  # type: ignore[no-untyped-call]
    host = os.environ.get("HOST", "0.0.0.0")

    def start(_worker: object) -> None:
        try:
            sys.modules["function"]._INSTANCE.start()  # The framework loads its source again, by that name.
        except TierfedError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            os._exit(_BOOT_FAILED)

    class Server(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            bind = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            settings = {"bind": bind, "threads": _THREADS, "timeout": 0, "loglevel": "error"}
            for name, value in (
                settings | {"post_worker_init": start, "control_socket_disable": True}
            ).items():
                if name in self.cfg.settings:
                    self.cfg.set(name, value)

        def load(self) -> Any:
            return app

    Server().run()


if __name__ == "__main__":
    try:
        _run()
    except InputError as mistake:
        print(f"Error: {mistake}", file=sys.stderr)
        sys.exit(2)
