"""An OAuth token endpoint on loopback. It issues unsigned tokens, which the test broker accepts."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl

from testkit.broker import PASSWORD, USER


def _encode_segment(claims):
    return base64.urlsafe_b64encode(json.dumps(claims).encode()).rstrip(b"=").decode()


class TokenServer(HTTPServer):
    """Grants tokens to the client `USER`. If `response` is set, it returns that status and body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _TokenRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.lifetime_seconds, self.response, self.requests = 3600, None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def build_response(self, authorization):
        credentials = base64.b64decode(authorization.removeprefix("Basic "))
        if credentials != f"{USER}:{PASSWORD}".encode():
            return 401, b"invalid client " + credentials
        claims = {"sub": USER, "exp": time.time() + self.lifetime_seconds}
        token = f"{_encode_segment({'alg': 'none'})}.{_encode_segment(claims)}."
        return 200, json.dumps(
            {"access_token": token, "expires_in": self.lifetime_seconds}
        ).encode()


class _TokenRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.requests.append(dict(parse_qsl(form)))
        status, body = self.server.response or self.server.build_response(
            self.headers["Authorization"]
        )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Disable the access log."""
