"""Access tokens for SASL OAUTHBEARER, from the OAuth 2.0 client credentials grant."""

import base64
import math
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from typing import Annotated
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import msgspec
from kafka import errors
from kafka.net.sasl.oauth import AbstractTokenProvider

from stream.config.kafka import OAuthConfig
from stream.errors import UserError
from stream.tls import create_tls_context

_TIMEOUT_SECONDS = 5
_MAX_RESPONSE_BYTES = 2**20


class _TokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]+\Z")]
    #: In seconds. RFC 6749 makes it optional.
    expires_in: float = 60


class TokenEndpointUnavailableError(errors.KafkaConnectionError):
    """The token endpoint failed temporarily. Clients retry it like any connection error."""


class ClientCredentialsTokenProvider(AbstractTokenProvider):
    """Caches a token, and replaces it after half of its lifetime. Thread-safe.

    `read_secret` is called for each token request, so a rotated secret needs no restart.
    """

    def __init__(self, config: OAuthConfig, client_id: str, read_secret: Callable[[], str]) -> None:
        self._config, self._client_id, self._read_secret = config, client_id, read_secret
        self._tls_context = create_tls_context(config.ca_file, "kafka.oauth.ca_file")
        self._lock, self._token = threading.Lock(), ""
        self._refresh_time = self._expiry_time = -math.inf

    def token(self) -> str:
        """Return an unexpired token. Raises `UserError` or `TokenEndpointUnavailableError`."""
        with self._lock:
            if (now := time.monotonic()) >= self._refresh_time:
                try:
                    response = self._request_token()
                    self._token, self._expiry_time = (
                        response.access_token,
                        now + response.expires_in,
                    )
                except TokenEndpointUnavailableError:
                    if time.monotonic() >= self._expiry_time:
                        raise
                self._refresh_time = (now + self._expiry_time) / 2
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._config.extensions

    def _request_token(self) -> _TokenResponse:
        form = {"grant_type": "client_credentials"}
        if self._config.scope:
            form["scope"] = self._config.scope
        request = Request(str(self._config.token_url), urlencode(form).encode())
        credentials = f"{quote_plus(self._client_id)}:{quote_plus(self._read_secret())}"
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(credentials.encode()).decode()}"
        )
        # No error quotes the response body, which may contain a token or echo the secret.
        endpoint = f"The token endpoint {self._config.token_url}"
        # Plain HTTP is allowed only on loopback. A proxy would receive the secret unencrypted.
        proxy_handler = ProxyHandler({} if request.type == "http" else None)
        opener = build_opener(proxy_handler, HTTPSHandler(context=self._tls_context))
        try:
            with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                body = response.read(_MAX_RESPONSE_BYTES)
                if response.length and len(body) < _MAX_RESPONSE_BYTES:
                    raise IncompleteRead(b"")
            return msgspec.json.decode(body, type=_TokenResponse, strict=False)
        except HTTPError as error:
            error.close()
            problem = f"{endpoint} returned HTTP {error.code}"
            if error.code >= 500 or error.code in (
                HTTPStatus.TOO_MANY_REQUESTS,
                HTTPStatus.REQUEST_TIMEOUT,
            ):
                raise TokenEndpointUnavailableError(problem) from None
            raise UserError(
                f"{problem} for client {self._client_id!r}. "
                "Check kafka.username, the password and kafka.oauth."
            ) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", type(error).__name__)
            raise TokenEndpointUnavailableError(f"{endpoint} is unreachable: {cause}") from None
        except msgspec.DecodeError:
            raise UserError(
                f"{endpoint} returned no valid access_token. Check kafka.oauth.token_url."
            ) from None
