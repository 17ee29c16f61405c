"""The `http` section: the address of the HTTP server."""

from pydantic import Field

from stream.config.base import ConfigSection


class HttpConfig(ConfigSection):
    host: str = Field("127.0.0.1", min_length=1)
    """The bind address of the live page, `/metrics` and the probes. They have no authentication."""
    port: int = Field(9464, ge=0, le=65535)
    """The port. 0 selects a free one."""
