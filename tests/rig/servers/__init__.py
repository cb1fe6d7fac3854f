"""Real servers on loopback. Each is ready once built; use it in a `with` block, or call `close`."""

import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

from rig.http import Reply, Request
from rig.wait import TIMEOUT


def call(
    method: str,
    url: str,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: float = TIMEOUT,
) -> Any:
    """Sends `body` as JSON, unless it is bytes, and returns the JSON or text that comes back.

    Any failure is an `OSError`; a status other than 2xx is its subclass `urllib.error.HTTPError`.
    """
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, dict(headers or {}), method=method)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    with opener.open(request, timeout=timeout) as reply:
        text = reply.read().decode()
        return json.loads(text) if text and reply.headers.get_content_type() == "application/json" else text


def forward(
    url: str, request: Request, headers: Mapping[str, str] | None = None, tls: ssl.SSLContext | None = None
) -> Reply:
    """Passes a request with a JSON reply on to the server at `url`, as a proxy does."""
    try:
        headers = {"Content-Type": "application/json", **(headers or {})}
        return Reply.json(call(request.method, url + request.target, request.body or None, headers, tls))
    except urllib.error.HTTPError as error:
        return Reply(error.code, error.read())
