"""Chromium and a bare HTTPS client, as an operator's browser and a scraper."""

import contextlib
import ssl
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

from programs import program

HOSTILE = "<img src=x onerror=alert(1)>\"'&{{7}}"
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"), args=[_OFFLINE])
        yield browser
        browser.close()


@contextlib.contextmanager
def tab(browser, link, **options):
    """A fresh profile at `link`. It fails on a script's error, a breach of the policy, or any other host."""
    with browser.new_context(ignore_https_errors=True, **options) as context:
        page, faults, host = context.new_page(), [], urlsplit(link).netloc
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: urlsplit(sent.url).netloc == host or faults.append(sent.url))
        page.goto(link)
        yield page
        assert not faults


def fetch(address, path, method="GET", body=None, **headers):
    """The status, the headers and the body."""
    url, unchecked = urlsplit(address), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    secure = url.scheme == "https"
    connection = HTTPSConnection(url.netloc, context=unchecked) if secure else HTTPConnection(url.netloc)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()
