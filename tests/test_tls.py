import ssl
import subprocess
from contextlib import suppress

import pytest

from stream.tls import create_tls_context

#: The procedure that Kafka tutorials describe.
CREATE_CERTIFICATES_SCRIPT = """
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -new -x509 $key -subj /CN=ca -keyout ca.key -out ca.pem
openssl req -new -x509 $key -subj /CN=ca -keyout other.key -out other.pem
openssl req -new $key -subj /CN=broker.test -keyout server.key -out server.csr
openssl x509 -req -in server.csr -CA ca.pem -CAkey ca.key -CAcreateserial -out server.pem
"""


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    subprocess.run(["sh", "-ec", CREATE_CERTIFICATES_SCRIPT], cwd=directory, check=True)
    return directory


def run_handshake(directory, ca_name, host):
    """Run a handshake in memory, and return the server's certificate."""
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(directory / "server.pem", directory / "server.key")
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    client_context = create_tls_context(directory / ca_name, "ca_file")
    client = client_context.wrap_bio(to_client, to_server, server_hostname=host)
    for endpoint in [client, server] * 3:
        with suppress(ssl.SSLWantReadError):
            endpoint.do_handshake()
    return client.getpeercert()


def test_private_ca_without_key_usage_is_accepted(certificate_directory):
    certificate = run_handshake(certificate_directory, "ca.pem", "broker.test")
    assert certificate["subject"] == ((("commonName", "broker.test"),),)


@pytest.mark.parametrize(("ca_name", "host"), [("other.pem", "broker.test"), ("ca.pem", "a.test")])
def test_chain_and_host_name_are_verified(certificate_directory, ca_name, host):
    with pytest.raises(ssl.SSLCertVerificationError):
        run_handshake(certificate_directory, ca_name, host)
