"""The OpenAPI document, drawn from the routes that a server really has."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from tierfed.deploy.net.routes import Route

_PARAMETER = re.compile(r"{(\w+)(?::(\w+))?}")
_TYPES = {"int": "integer", "float": "number"}
_SCHEMAS = "#/components/schemas/"
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}, "message": {"type": "string"}}}
_SIGNED = {
    "type": "http",
    "scheme": "Tierfed",
    "description": "Ed25519 over recipient, epoch, time, nonce, body hash, method, path and query.",
}


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n")
    error = {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}}
    operation: dict[str, Any] = {
        "summary": summary,
        "description": description.strip(),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": _TYPES.get(kind, "string")}}
            for name, kind in _PARAMETER.findall(route.path)
        ],
        "security": [{"signed": sorted(route.roles)}] if route.roles else [],
        "responses": {
            "200": {"description": "Done."},
            "default": {"description": "Not done.", "content": error},
        },
    }
    if route.method != "GET" and route.limit:
        content: dict[str, Any] = {"application/octet-stream": {}}
        if route.body:
            schema = route.body.model_json_schema(ref_template=_SCHEMAS + "{model}")
            schemas.update(schema.pop("$defs", {}))
            content = {"application/json": {"schema": schema}}
        operation["requestBody"] = {"description": f"At most {route.limit:,} bytes.", "content": content}
    return operation


def describe(routes: Iterable[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    schemas: dict[str, Any] = {"Error": _ERROR}
    for route in routes:
        path = _PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tierfed", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"signed": _SIGNED}},
    }
