"""Translates the config's TLS and SASL settings to those of kafka-python."""

import ssl
from functools import partial
from pathlib import Path
from typing import Any

from stream.config.kafka import KafkaConfig
from stream.errors import UserError
from stream.kafka.oauth import ClientCredentialsTokenProvider
from stream.tls import create_tls_context

#: All clients of one config share a token.
_token_providers: list[tuple[KafkaConfig, ClientCredentialsTokenProvider]] = []


def build_security_settings(kafka: KafkaConfig) -> dict[str, Any]:
    """Return the client settings.

    Credentials are loaded here first, because the library reports a failure to load them on its
    I/O thread only as a timeout.
    """
    settings: dict[str, Any] = {"security_protocol": kafka.security_protocol}
    if "SSL" in kafka.security_protocol:
        settings["ssl_context"] = _create_broker_tls_context(kafka)
    if "SASL" not in kafka.security_protocol:
        return settings
    settings["sasl_mechanism"] = kafka.sasl_mechanism
    match kafka.sasl_mechanism:
        case "AWS_MSK_IAM":
            _check_aws_credentials()
        case "OAUTHBEARER":
            settings["sasl_oauth_token_provider"] = provider = _get_token_provider(kafka)
            provider.token()
        case _:
            settings["sasl_plain_username"] = kafka.username
            settings["sasl_plain_password"] = _read_password(kafka)
    return settings


def _get_token_provider(kafka: KafkaConfig) -> ClientCredentialsTokenProvider:
    for provider_config, provider in _token_providers:
        if provider_config == kafka:
            return provider
    read_secret = partial(_read_password, kafka)
    provider = ClientCredentialsTokenProvider(kafka.oauth, str(kafka.username), read_secret)
    _token_providers.append((kafka, provider))
    return provider


def _check_aws_credentials() -> None:
    # Imported on demand, because it is slow and only this mechanism needs it.
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
    from botocore.session import Session

    try:
        session = Session()
        if not session.get_config_variable("region"):
            raise UserError("AWS_MSK_IAM requires the cluster's region. Set AWS_DEFAULT_REGION.")
        if (credentials := session.get_credentials()) is None:
            raise NoCredentialsError
        credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"Cannot load the AWS credentials for AWS_MSK_IAM: {error}") from None


def _read_password(kafka: KafkaConfig) -> str:
    if kafka.password:
        return kafka.password.get_secret_value()
    try:
        return Path(str(kafka.password_file)).read_text("utf-8").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "the file is not UTF-8 text")
        raise UserError(
            f"Cannot read kafka.password_file {kafka.password_file}: {cause}."
        ) from None


def _create_broker_tls_context(kafka: KafkaConfig) -> ssl.SSLContext:
    context = create_tls_context(kafka.ca_file, "kafka.ca_file")
    if kafka.certificate_file:
        # With a password of None, OpenSSL would prompt for one on the terminal.
        key_password = kafka.key_password.get_secret_value() if kafka.key_password else ""
        try:
            context.load_cert_chain(kafka.certificate_file, kafka.key_file, key_password)
        except OSError as error:
            raise UserError(
                f"Cannot load kafka.certificate_file {kafka.certificate_file} and its key: "
                f"{error.strerror}. Check kafka.key_file and kafka.key_password."
            ) from None
    return context
