"""What tierfed-lite leaves out, and how to get it."""

_EDGE = ("aiohttp", "httptools", "prometheus_client", "sqlalchemy", "starlette", "uvicorn", "yarl")
_LEFT_OUT = {
    **dict.fromkeys(("torch", "jinja2", "onnx", "onnxscript"), "Uninstall it, and install tierfed"),
    **dict.fromkeys(_EDGE, "Install tierfed-lite with its [edge] extra"),
    **dict.fromkeys(("dp_accounting", "scipy"), "Install tierfed-lite with its [private] extra"),
}


def left_out(error: BaseException) -> str | None:
    """What to install, if the error is for want of such a package.

    >>> left_out(ModuleNotFoundError(name="scipy.special"))
    'This needs scipy, which tierfed-lite leaves out. Install tierfed-lite with its [private] extra.'
    """
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if package not in _LEFT_OUT:
        return None
    return f"This needs {package}, which tierfed-lite leaves out. {_LEFT_OUT[package]}."
