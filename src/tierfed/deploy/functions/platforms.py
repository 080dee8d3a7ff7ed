"""Between each platform's form of a request and an instance's."""

import base64
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlencode

from tierfed.core.errors import InputError
from tierfed.deploy.functions.instance import Reply, Request
from tierfed.deploy.net.routes import MAX_BODY

Serve = Callable[[Request], Reply]


def answer_flask(serve: Serve, request: Any) -> tuple[bytes, int, list[tuple[str, str]]]:
    """A request from functions-framework. The last forwarded address is the one that the platform saw."""
    client = (
        request.headers.get("x-forwarded-for", "").rpartition(",")[2].strip() or request.remote_addr or ""
    )
    path, query = quote(request.path, safe="/+,:"), request.query_string.decode("latin-1")
    body = bytearray()
    while len(body) <= 2 * MAX_BODY and (more := request.stream.read(MAX_BODY)):  # A longer one is refused.
        body += more
    reply = serve(Request(request.method, path, query, dict(request.headers), bytes(body), client))
    return reply.body, reply.status, reply.headers


def _from_event(event: dict[str, Any]) -> Request:
    body, headers, context = (
        event.get("body") or "",
        dict(event.get("headers") or {}),
        event["requestContext"],
    )
    data = base64.b64decode(body) if event.get("isBase64Encoded") else body.encode()
    if event.get("version") == "2.0":
        if event.get("cookies"):
            headers["cookie"] = "; ".join(event["cookies"])
        method, client = context["http"]["method"], context["http"]["sourceIp"]
        return Request(method, event["rawPath"], event.get("rawQueryString", ""), headers, data, client)
    query = urlencode(sorted((event.get("queryStringParameters") or {}).items()))
    return Request(event["httpMethod"], event["path"], query, headers, data, context["identity"]["sourceIp"])


def answer_event(serve: Serve, event: dict[str, Any]) -> dict[str, Any]:
    """A Lambda event, in payload format 2.0 (function URLs and HTTP APIs) or 1.0 (REST APIs)."""
    try:
        request = _from_event(event)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError("This event is not a request from a function URL or from API Gateway.") from None
    reply = serve(request)
    cookies = [value for name, value in reply.headers if name == "set-cookie"]
    answer = {
        "statusCode": reply.status,
        "headers": {
            name: value for name, value in reply.headers if name not in ("set-cookie", "content-length")
        },
        "body": base64.b64encode(reply.body).decode(),
        "isBase64Encoded": True,
    }
    if not cookies:
        return answer
    newer = event.get("version") == "2.0"
    return answer | ({"cookies": cookies} if newer else {"multiValueHeaders": {"set-cookie": cookies}})
