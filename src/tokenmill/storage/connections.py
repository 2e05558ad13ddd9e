"""Connections to one server that stay open, for many small GETs from many threads."""

import contextlib
import functools
import http.client
import os
import ssl
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from tokenmill.storage import overlap

_REDIRECTS = (301, 302, 303, 307, 308)
_ONLY_REDIRECTS = urllib3.Retry(None, 0, 0, redirect=10, other=0, respect_retry_after_header=False)


class Connections:
    """They go by the proxy and the certificates that `requests` would use.

    urllib3 takes over twice the CPU time of `http.client` for a request, and that time limits the rate of
    rows. So it serves only where there is a proxy or a redirect.
    """

    def __init__(self, origin: str, timeout: float) -> None:
        self._origin, self._timeout = origin, timeout
        settings = requests.Session().merge_environment_settings(origin, {}, None, None, None)
        options: dict[str, Any] = {"maxsize": 2 * overlap.MOST_THREADS}
        host = urlsplit(origin).netloc
        self._connect: Any = functools.partial(http.client.HTTPConnection, host, timeout=timeout)
        bundle = settings["verify"]
        if not isinstance(bundle, str):
            bundle = requests.utils.DEFAULT_CA_BUNDLE_PATH
        options["ca_cert_dir" if os.path.isdir(bundle) else "ca_certs"] = bundle
        if origin.startswith("https:"):
            context = ssl.create_default_context(
                cafile=options.get("ca_certs"), capath=options.get("ca_cert_dir")
            )
            self._connect = functools.partial(
                http.client.HTTPSConnection, host, timeout=timeout, context=context
            )
        self._manager = urllib3.PoolManager(**options)
        if proxy := requests.utils.select_proxy(origin, settings["proxies"] or {}):
            headers = requests.adapters.HTTPAdapter().proxy_headers(proxy)
            self._manager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
        self._is_direct, self._idle = not proxy, deque[http.client.HTTPConnection]()

    @contextlib.contextmanager
    def get(self, url: str, headers: dict[str, str], *, follow_redirects: bool) -> Iterator[Any]:
        """Yield the reply, with its body unread."""
        if self._is_direct:
            with self._get_directly(url.removeprefix(self._origin), headers) as reply:
                if not (follow_redirects and reply.status in _REDIRECTS):
                    yield reply
                    return
            self._is_direct = False
        routed = self._manager.urlopen(
            "GET",
            url,
            headers=headers,
            timeout=self._timeout,
            retries=_ONLY_REDIRECTS,
            redirect=follow_redirects,
            preload_content=False,
        )
        try:
            yield routed
        finally:
            if not routed.closed:  # else the rest of its body would be the next reply
                routed.close()
            routed.release_conn()

    @contextlib.contextmanager
    def _get_directly(self, target: str, headers: dict[str, str]) -> Iterator[http.client.HTTPResponse]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()

        def ask() -> http.client.HTTPResponse:
            connection.request("GET", target, headers=headers)
            return connection.getresponse()

        with contextlib.ExitStack() as unless_reusable:
            unless_reusable.callback(connection.close)
            was_open = connection.sock is not None
            try:
                reply = ask()
            except (ConnectionError, ssl.SSLError):
                if not was_open:
                    raise
                connection.close()  # the server ended it while it was idle, which is no fault
                reply = ask()
            unless_reusable.callback(reply.close)
            yield reply
            if reply.isclosed():
                unless_reusable.pop_all()
                self._idle.append(connection)


@functools.lru_cache(maxsize=64)
def connections_to(origin: str, timeout: float, pid: int) -> Connections:
    return Connections(origin, timeout)
