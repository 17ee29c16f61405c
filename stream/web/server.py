"""The worker's HTTP server: the live page, `/metrics`, `/healthz` and `/readyz`.

Its threads read the `Monitor` and never access the pipeline.
"""

import errno
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from waitress import wasyncore
from waitress.server import TcpWSGIServer

from stream.clock import get_wall_clock_ms
from stream.config import Config
from stream.errors import UserError
from stream.monitor import Monitor
from stream.monitor.prometheus import create_registry
from stream.monitor.pushgateway import push_metrics_in_background
from stream.web.html import load_plotly_script, render_live_page
from stream.web.live_api import get_device_view, get_fleet_view, get_model_view

#: Beyond this count, each new connection replaces the oldest one that has no request in progress.
_MAX_CONNECTIONS = 256
_PLAIN_TEXT, _JSON = "text/plain; charset=utf-8", "application/json"

#: Status, content type and body.
_Response = tuple[HTTPStatus, str, bytes]


@contextmanager
def run_http_server(config: Config) -> Iterator[MonitorHttpServer]:
    """Serve a new `Monitor`, and push its metrics if `metrics.pushgateway` is set."""
    with (
        closing(MonitorHttpServer(Monitor(config, get_wall_clock_ms))) as server,
        push_metrics_in_background(server.monitor, f"{socket.gethostname()}:{server.port}"),
    ):
        yield server


class _EvictingWsgiServer(TcpWSGIServer):
    """Evicts slow clients at the connection limit, where waitress would stop accepting probes."""

    def handle_accept(self) -> None:
        idle_channels = [
            channel for channel in self.active_channels.values() if not channel.requests
        ]
        if len(self.active_channels) >= _MAX_CONNECTIONS and idle_channels:
            idle_channels[0].handle_close()
        super().handle_accept()


class MonitorHttpServer:
    """Serves on `http.host` and `http.port`. Raises `UserError` if it cannot bind to them."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self._registry = monitor, create_registry(monitor)
        host, port = monitor.config.http.host, monitor.config.http.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server(
                (host, port),
                family=family,
                dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UserError(
                    f"Port {port} on {host} is already in use: stop the process that uses it, or "
                    "choose another port with --set http.port=N (0 selects a free port)."
                ) from None
            raise UserError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Check http.host and http.port."
            ) from None
        address, self.port, *_ = listener.getsockname()
        self._address = ipaddress.ip_address(address)
        # waitress warns whenever a request waits for a thread.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._dispatchers: dict[int, object] = {}
        self._server = _EvictingWsgiServer(
            self._handle_request,
            self._dispatchers,
            _sock=listener,
            bind_socket=False,
            sockinfo=(family, listener.type, listener.proto, listener.getsockname()),
            threads=8,
            connection_limit=2 * _MAX_CONNECTIONS,
            max_request_header_size=2**16,
            max_request_body_size=2**10,
            asyncore_use_poll=True,
            log_socket_errors=False,
        )
        self._thread = threading.Thread(target=self._server.run, name="http", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        host = "localhost" if self._address.is_unspecified else str(self._address)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def close(self) -> None:
        """Stop the request threads, and close the listener and all connections."""
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._dispatchers))
        self._thread.join()

    def _handle_request(
        self, request: WSGIEnvironment, start_response: StartResponse
    ) -> list[bytes]:
        method = request["REQUEST_METHOD"]
        status, content_type, body = HTTPStatus.NOT_IMPLEMENTED, _PLAIN_TEXT, b"use GET\n"
        if method in ("GET", "HEAD"):
            status, content_type, body = self._build_response(
                request.get("HTTP_HOST", ""),
                request["PATH_INFO"],
                parse_qs(request["QUERY_STRING"]),
            )
        headers = {
            "Content-Type": content_type,
            "Content-Length": str(len(body)),
            "Cache-Control": "max-age=3600" if "script" in content_type else "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        start_response(f"{status.value} {status.phrase}", list(headers.items()))
        return [] if method == "HEAD" else [body]

    def _build_response(
        self, host_header: str, path: str, query: dict[str, list[str]]
    ) -> _Response:
        """Return the response to a GET request."""
        # Prevents DNS rebinding: a site whose name resolves to 127.0.0.1 could read this port.
        if self._address.is_loopback and not _is_localhost_or_ip_address(host_header):
            message = b"Invalid Host header: use localhost or an IP address, or set http.host.\n"
            return HTTPStatus.FORBIDDEN, _PLAIN_TEXT, message
        if path in ("/healthz", "/readyz"):
            if self.monitor.is_stalled:
                return HTTPStatus.SERVICE_UNAVAILABLE, _PLAIN_TEXT, b"the worker loop is stalled\n"
            if path == "/readyz" and not self.monitor.health.is_ready:
                return HTTPStatus.SERVICE_UNAVAILABLE, _PLAIN_TEXT, b"not consuming yet\n"
            return HTTPStatus.OK, _PLAIN_TEXT, b"ok\n"
        if path == "/metrics":
            with self.monitor.track_delivery():
                return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._registry)
        if path == "/":
            page = render_live_page(self.monitor.config.name)
            return HTTPStatus.OK, "text/html; charset=utf-8", page.encode()
        if path == "/plotly.js":
            return HTTPStatus.OK, "text/javascript; charset=utf-8", load_plotly_script().encode()
        if path == "/api/fleet":
            fleet_view = get_fleet_view(self.monitor, query.get("search", [""])[0])
            return HTTPStatus.OK, _JSON, msgspec.json.encode(fleet_view)
        device_id = query.get("name", [""])[0]
        if path == "/api/model":
            model_view = get_model_view(self.monitor, device_id)
            return HTTPStatus.OK, _JSON, msgspec.json.encode(model_view)
        if path == "/api/device" and (view := get_device_view(self.monitor, device_id)):
            return HTTPStatus.OK, _JSON, msgspec.json.encode(view)
        return HTTPStatus.NOT_FOUND, _PLAIN_TEXT, b"not found\n"


def _is_localhost_or_ip_address(host_header: str) -> bool:
    """Return True if `host_header` is a host that no other site's DNS records can control."""
    try:
        host = urlsplit(f"//{host_header}").hostname or "localhost"
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
