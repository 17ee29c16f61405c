"""The `kafka` section: the connection, and the topics that sensorcast creates."""

import re
from typing import Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from stream.config.base import SECOND, ConfigSection, Duration


class OAuthConfig(ConfigSection):
    """The client credentials grant of `sasl_mechanism: OAUTHBEARER`."""

    token_url: str | None = None
    """The token endpoint. It must use HTTPS, unless it is on the loopback interface."""
    scope: str | None = None
    """The scopes to request, separated by spaces."""
    extensions: dict[str, str] = Field(default_factory=dict)
    """SASL extensions, such as Confluent Cloud's `logicalCluster` and `identityPoolId`."""
    ca_file: str | None = None
    """The PEM CA certificates to trust for `token_url`. If absent, the system's."""

    @field_validator("token_url")
    @classmethod
    def _check_token_url(cls, url: str | None) -> str | None:
        host_pattern = r"https://([\w.-]+|\[[\w:]+])|http://(localhost|127\.0\.0\.1|\[::1])"
        if url is not None and not re.fullmatch(rf"({host_pattern})(:\d+)?(/[!-~]*)?", url):
            raise ValueError("must be an https:// URL without credentials")
        return url


class KafkaConfig(ConfigSection):
    brokers: str = Field("127.0.0.1:9092", min_length=1)
    """Bootstrap servers, separated by commas."""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    """`SSL` and `SASL_SSL` use TLS, and verify the broker's certificate and host name."""
    sasl_mechanism: Literal[
        "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"
    ] = "SCRAM-SHA-512"
    """The SASL mechanism. `AWS_MSK_IAM` takes its credentials from the AWS SDK's default chain."""
    username: str | None = None
    """The SASL user, or the OAuth client id."""
    password: SecretStr | None = None
    """The SASL password, or the OAuth client secret. Prefer `SENSORCAST_KAFKA__PASSWORD` or
    `password_file`."""
    password_file: str | None = None
    """A file that contains the SASL password."""
    ca_file: str | None = None
    """The PEM CA certificates to trust. If absent, the system's."""
    certificate_file: str | None = None
    """The client's PEM certificate, for mutual TLS."""
    key_file: str | None = None
    """The client's PEM private key, unless `certificate_file` contains it."""
    key_password: SecretStr | None = None
    """The password of an encrypted private key."""
    compression: Literal["zstd", "lz4", "snappy", "gzip", "none"] | None = None
    """The codec of the records that sensorcast writes. If absent, `zstd`, or `gzip` on Azure Event
    Hubs. Input may use any codec."""
    partitions: int | None = Field(None, ge=1, le=1024)
    """The number of shards, which is the maximum number of workers. Fixed at the first start. If
    absent, the input's partition count, clamped to between 6 and 48."""
    keyed: bool = False
    """Every device stays on one input partition, so all workers may consume the input. If false,
    one worker consumes all of it and merges each device's messages in order."""
    retention: Duration = Field("7d", ge=SECOND)  # type: ignore[assignment]
    """The retention time of the topics that a worker creates."""
    session_timeout: Duration = Field("10s", ge=SECOND)  # type: ignore[assignment]
    """How long a dead worker keeps its shards, and blocks readers of its last transaction."""
    oauth: OAuthConfig = OAuthConfig()

    @model_validator(mode="after")
    def _check_security_settings(self) -> Self:
        uses_sasl, uses_tls = "SASL" in self.security_protocol, "SSL" in self.security_protocol
        if self.password and self.password_file:
            raise ValueError("set password or password_file, not both")
        uses_oauth = uses_sasl and self.sasl_mechanism == "OAUTHBEARER"
        if uses_oauth != bool(self.oauth.token_url):
            raise ValueError(
                "oauth.token_url and sasl_mechanism: OAUTHBEARER require each other, "
                "and security_protocol: SASL_SSL"
            )
        if self.sasl_mechanism == "AWS_MSK_IAM":
            if self.security_protocol != "SASL_SSL" or self.username:
                raise ValueError("AWS_MSK_IAM requires security_protocol: SASL_SSL and no username")
        elif uses_sasl and not (self.username and (self.password or self.password_file)):
            raise ValueError("SASL requires a username, and a password or password_file")
        if not uses_sasl and (self.username or self.password or self.password_file):
            raise ValueError("a username or password requires security_protocol: SASL_SSL")
        if not uses_tls and (self.ca_file or self.certificate_file):
            raise ValueError("certificates require security_protocol: SSL or SASL_SSL")
        if self.key_file and not self.certificate_file:
            raise ValueError("key_file requires certificate_file")
        return self
