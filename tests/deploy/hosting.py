"""A function platform on loopback: `python hosting.py KIND PORT FOLDER WORKERS fresh|warm`.

It ends TLS with an ordinary certificate, and each worker takes one request at a time. KIND `google` is the real
functions-framework. `aws` turns requests into Lambda events, of either format, under Lambda's limit of size.
`either` draws one of the two for each request. A `fresh` worker is forked from a parent that has only imported
modules, and exits after one request.
"""

import base64
import json
import os
import secrets
import sys
import time
from pathlib import Path
from urllib.parse import parse_qsl

from functions_framework import create_app
from functions_framework._http.gunicorn import GunicornApplication
from werkzeug import Request, Response

from tierfed import function
from tierfed.protocol.field.messages import Message

PAYLOAD = 6 * 2**20
STAGE = "/prod"


def event_of(request, *, newer):
    binary = request.content_type == "application/octet-stream"
    body = base64.b64encode(request.data).decode() if binary else request.data.decode(errors="replace")
    event = {"headers": dict(request.headers), "body": body, "isBase64Encoded": binary}
    query = request.query_string.decode()
    if newer:
        context = {"http": {"method": request.method, "sourceIp": request.remote_addr}}
        return event | {
            "version": "2.0",
            "rawPath": request.path,
            "rawQueryString": query,
            "requestContext": context,
        }
    return event | {
        "httpMethod": request.method,
        "path": request.path.removeprefix(STAGE),
        "queryStringParameters": dict(parse_qsl(query)[::-1]) or None,
        "requestContext": {"identity": {"sourceIp": request.remote_addr}},
    }


@Request.application
def aws(request):
    event = json.dumps(event_of(request, newer=secrets.randbelow(2)))
    answer = function.handler(json.loads(event), None)
    if max(len(event), len(json.dumps(answer))) > PAYLOAD:
        return Response(status=413)
    cookies = answer.get("cookies") or answer.get("multiValueHeaders", {}).get("set-cookie", [])
    headers = [*answer["headers"].items(), *(("set-cookie", cookie) for cookie in cookies)]
    return Response(base64.b64decode(answer["body"]), answer["statusCode"], headers)


def main(kind, port, folder, workers, life):
    apps = [aws] * (kind != "google") + [create_app("serve", function.__file__, "http")] * (kind != "aws")
    if life == "fresh":  # What each instance would import and compile by itself.
        import aiohttp  # noqa: F401

        import tierfed.deploy.jobs.cloud_routes
        import tierfed.deploy.storage.sqlite
        import tierfed.report.live.cloud  # noqa: F401

        for model in Message.__subclasses__():
            model.model_rebuild()

    def timed(environ, start_response):
        start, reply = time.time(), secrets.choice(apps)(environ, start_response)
        with Path(folder, f"{port}.requests").open("a") as log:
            log.write(json.dumps([os.getpid(), start, time.time() - start, environ["PATH_INFO"]]) + "\n")
        return reply

    options = {
        "certfile": f"{folder}/web.pem",
        "workers": int(workers),
        "threads": 1,
        "control_socket_disable": True,
    }
    if life == "fresh":
        options["post_request"] = lambda worker, request, environ, response: os._exit(0)
    GunicornApplication(timed, "127.0.0.1", port, False, **options).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
