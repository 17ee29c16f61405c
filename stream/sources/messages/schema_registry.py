"""A client for a Confluent-compatible schema registry."""

from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass
from uuid import UUID

import msgspec
import urllib3

from stream.config.input import SchemaRegistryConfig
from stream.errors import UserError
from stream.tls import create_tls_context

_TIMEOUT_SECONDS = 3
_MAX_RESPONSE_BYTES, _MAX_REFERENCE_COUNT = 2**22, 100
#: The registry's error codes for an unknown subject, version and schema.
_NOT_FOUND_CODES = (40401, 40402, 40403)
#: The caller retries the whole batch. urllib3 drops the credentials on a redirect to another host.
_REDIRECTS_ONLY = urllib3.Retry(
    total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False
)


class SchemaRegistryUnavailableError(UserError):
    """The registry is temporarily unavailable. The messages are valid: retry them later."""

    def __init__(self, url: str, cause: object) -> None:
        super().__init__(
            f"The schema registry at {url} is unavailable: {cause}. "
            "If this persists, check input.registry.url."
        )


class SchemaAccessDeniedError(UserError):
    """The credentials cannot read any schema."""


class UnusableSchemaError(Exception):
    """One schema is missing, forbidden or invalid. Its messages are dead letters."""


class SchemaReference(msgspec.Struct):
    name: str
    subject: str
    version: int


class RegisteredSchema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str = "AVRO"
    references: list[SchemaReference] | None = None
    #: The name by which another schema refers to this one.
    reference_name: str = ""


def format_schema_id(prefix: bytes) -> str:
    """Return the id or the GUID in a wire format `prefix`."""
    return str(UUID(bytes=prefix[1:]) if prefix[0] else int.from_bytes(prefix[1:]))


class SchemaRegistryClient:
    """Fetches schemas. The `fetch_` methods raise each of this module's errors."""

    def __init__(self, config: SchemaRegistryConfig) -> None:
        self._url = (config.url or "").rstrip("/")
        #: The newest path that returned a schema.
        self._readable_path: str | None = None
        try:
            password = config.password.get_secret_value() if config.password else ""
            if config.password_file:
                password = config.password_file.read_text().rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "the file is not text"
            raise UserError(f"Cannot read input.registry.password_file: {cause}.") from None
        self._pool = _create_pool(
            self._url,
            headers=urllib3.make_headers(
                basic_auth=f"{config.username}:{password}" if config.username else None,
                basic_auth_encoding="utf-8",
            ),
            ssl_context=create_tls_context(config.ca_file, "input.registry.ca_file"),
        )

    def fetch_schema(self, prefix: bytes) -> RegisteredSchema:
        """Return the schema for a wire format `prefix`."""
        if not prefix[0] and int.from_bytes(prefix[1:], signed=True) <= 0:
            raise UnusableSchemaError("it is not in the registry")
        path = f"/schemas/{'guids' if prefix[0] else 'ids'}/{format_schema_id(prefix)}"
        return self._fetch_entry(path)

    def fetch_references(self, schema: RegisteredSchema) -> list[RegisteredSchema]:
        """Return the schemas that `schema` refers to, even indirectly, each after its own."""
        entries: list[RegisteredSchema] = []
        visited: set[tuple[str, int]] = set()

        def visit_references(parent: RegisteredSchema) -> None:
            for reference in parent.references or ():
                if (reference.subject, reference.version) in visited:
                    continue
                if len(visited) >= _MAX_REFERENCE_COUNT:
                    raise UnusableSchemaError(f"it has over {_MAX_REFERENCE_COUNT} references")
                visited.add((reference.subject, reference.version))
                path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
                # Old messages still refer to a version after it is soft-deleted.
                entry = self._fetch_entry(f"{path}?deleted=true")
                entry.reference_name = reference.name
                visit_references(entry)
                entries.append(entry)

        visit_references(schema)
        return entries

    def _fetch_entry(self, path: str) -> RegisteredSchema:
        status, body = self._send_request(path)
        fields = body if isinstance(body, dict) else {}
        if status == 200 and "schema" in fields:
            self._readable_path = path
            try:
                return msgspec.convert(fields, RegisteredSchema, strict=False)
            except msgspec.ValidationError as error:
                raise UnusableSchemaError(f"its registry entry is invalid: {error}") from None
        if status == 404 and fields.get("error_code") in _NOT_FOUND_CODES:
            raise UnusableSchemaError("it is not in the registry")
        if status == 403 and self._can_read_other_schemas():
            raise UnusableSchemaError("the registry denies access to its subject (HTTP 403)")
        if status in (401, 403):
            raise SchemaAccessDeniedError(
                f"The schema registry at {self._url} rejected the credentials (HTTP {status}). "
                "Check input.registry.username and input.registry.password."
            )
        # While the registry restarts, a reverse proxy may return 404 or its own error page.
        raise SchemaRegistryUnavailableError(self._url, f"HTTP {status} without a schema")

    def _can_read_other_schemas(self) -> bool:
        """Ask the registry again, since revoked credentials must not dead-letter every message."""
        status, body = self._send_request(self._readable_path or "/subjects")
        if status >= 500 or status == 429:
            raise SchemaRegistryUnavailableError(self._url, f"HTTP {status}")
        return status == 200 and bool(body)

    def _send_request(self, path: str) -> tuple[int, Any]:
        """Return the status and the parsed body, which is None unless it is JSON."""
        try:
            with self._pool.request(
                "GET",
                self._url + path,
                timeout=_TIMEOUT_SECONDS,
                retries=_REDIRECTS_ONLY,
                preload_content=False,
            ) as response:
                return response.status, msgspec.json.decode(response.read(_MAX_RESPONSE_BYTES))
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise SchemaRegistryUnavailableError(self._url, cause) from None
        except ValueError, RecursionError:
            return response.status, None


def _create_pool(url: str, **options: Any) -> urllib3.PoolManager:
    """Return a connection pool for `url` that respects `http_proxy`, `https_proxy`, `no_proxy`."""
    target = urlsplit(url)
    if not (proxy_url := getproxies().get(target.scheme)) or proxy_bypass(target.netloc):
        return urllib3.PoolManager(**options)
    proxy = urllib3.util.parse_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    return urllib3.ProxyManager(
        proxy._replace(auth=None).url,
        proxy_headers=urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth)),
        **options,
    )
