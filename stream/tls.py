"""The TLS context of every outgoing connection that takes a `ca_file`."""

import ssl
from pathlib import Path

from stream.errors import UserError


def create_tls_context(ca_file: str | Path | None, setting_name: str) -> ssl.SSLContext:
    """Return a client context that verifies the certificate chain and the host name.

    It trusts `ca_file`, or the system's CAs if that is None. Errors name `setting_name`.
    """
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"Cannot load {setting_name} {ca_file}: {error.strerror}.") from None
    # Strict mode requires extensions that `openssl req -new -x509` omits, such as keyUsage.
    # Kafka's Java client and librdkafka do not require them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
