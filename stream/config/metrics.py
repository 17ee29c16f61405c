"""The `metrics` section."""

from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from stream.config.base import SECOND, ConfigSection, Duration


class MetricsConfig(ConfigSection):
    """Settings of the export to Prometheus."""

    devices: int = Field(100, ge=0, le=2000)
    """The maximum number of a worker's devices with their own series. Alerting ones come first."""
    hold: Duration = Field("3m")  # type: ignore[assignment]
    """The minimum time for which an incident is exported. Keep it above two scrape intervals."""
    pushgateway: SecretStr | None = None
    """Also push to this Pushgateway, as in `http://user:password@gateway:9091`."""
    push_every: Duration = Field("15s", ge=SECOND)  # type: ignore[assignment]
    """The interval between pushes."""

    @field_validator("pushgateway")
    @classmethod
    def _check_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            try:
                parts = urlsplit(url.get_secret_value())
                is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError:
                is_valid = False
            if not is_valid:
                raise ValueError("must be a URL such as http://gateway:9091")
        return url
