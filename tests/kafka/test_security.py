import os
import subprocess
import sys

import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from kafka.errors import KafkaError

from stream.errors import UserError
from stream.kafka import clients
from testkit.broker import PASSWORD, USER, find_free_ports
from testkit.waiting import wait_until
from testkit.workers import (
    prepare_all_topics,
    prepare_config,
    run_worker_to_end,
    send_fleet_rows,
    write_config_file,
)

pytestmark = pytest.mark.service
#: The ACLs that docs/guarantees.md lists for a pipeline.
REQUIRED_ACLS = {
    ResourceType.TOPIC: ["READ", "WRITE", "CREATE", "DESCRIBE_CONFIGS"],
    ResourceType.GROUP: ["READ"],
    ResourceType.TRANSACTIONAL_ID: ["WRITE"],
}


@pytest.fixture(scope="module")
def sasl_settings(broker):
    with broker.create_admin_client() as admin:
        credential = UserScramCredentialUpsertion(USER, ScramMechanism.SCRAM_SHA_512, PASSWORD)
        admin.alter_user_scram_credentials([credential])
    return {
        "brokers": broker.sasl_address,
        "security_protocol": "SASL_SSL",
        "ca_file": str(broker.certificate_file),
        "username": USER,
    }


def grant_acls(broker, config, omitted_type=None):
    acls = [
        ACL(
            f"User:{USER}", "*", ACLOperation[operation], ACLPermissionType.ALLOW,
            ResourcePattern(resource_type, config.name, ACLResourcePatternType.PREFIXED),
        )
        for resource_type, operations in REQUIRED_ACLS.items()
        if resource_type != omitted_type
        for operation in operations
    ]  # fmt: skip
    with broker.create_admin_client() as admin:
        assert not admin.create_acls(acls)["failed"]


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-512", "PLAIN"])
def test_worker_runs_over_sasl_ssl_with_documented_acls(
    broker, fleet, sasl_settings, tmp_path, mechanism
):
    (tmp_path / "secret").write_text(PASSWORD + "\n")
    login = {"sasl_mechanism": mechanism, "password_file": str(tmp_path / "secret")}
    config = prepare_config(broker, fleet, kafka=sasl_settings | login)
    grant_acls(broker, config)
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    assert len(broker.read_json(f"{config.name}.scores")) == 30


@pytest.fixture
def oauth_settings(sasl_settings, token_server):
    oauth = {"token_url": token_server.url, "scope": "kafka", "extensions": {"logicalCluster": "a"}}
    return sasl_settings | {"sasl_mechanism": "OAUTHBEARER", "password": PASSWORD, "oauth": oauth}


@pytest.fixture
def iam_settings(sasl_settings, monkeypatch):
    """Dummy credentials, with every other source of credentials disabled."""
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    variables = {
        "AWS_ACCESS_KEY_ID": "DUMMYKEY",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    return sasl_settings | {"sasl_mechanism": "AWS_MSK_IAM", "username": None}


@pytest.mark.parametrize("settings_fixture", ["oauth_settings", "iam_settings"])
def test_worker_runs_with_oauth_and_iam(broker, fleet, settings_fixture, request):
    config = prepare_config(broker, fleet, kafka=request.getfixturevalue(settings_fixture))
    grant_acls(broker, config)
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    wait_until(lambda: len(broker.read_json(f"{config.name}.scores")) == 30)


def test_connection_outlives_its_token(broker, oauth_settings, token_server):
    token_server.lifetime_seconds = 3
    config = broker.make_config(kafka=oauth_settings)
    with wait_until(
        lambda: clients.create_admin_client(config), ignored_errors=[UserError]
    ) as admin:
        wait_until(
            lambda: admin.describe_cluster()["brokers"] and len(token_server.requests) >= 3,
            ignored_errors=[KafkaError],
        )


def test_token_that_broker_rejects_is_an_authentication_error(broker, oauth_settings, token_server):
    token_server.response = (200, b'{"access_token": "not-a-jwt"}')
    with pytest.raises(UserError, match=r"Authentication failed.*Check kafka\.oauth"):
        clients.create_admin_client(broker.make_config(kafka=oauth_settings))


def test_iam_errors_name_their_cause(broker, iam_settings, monkeypatch):
    config = broker.make_config(kafka=iam_settings)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "OTHERDUMMYKEY")
    with pytest.raises(UserError, match="Authentication failed for the AWS identity"):
        clients.create_admin_client(config)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(UserError, match="Set AWS_DEFAULT_REGION"):
        clients.create_admin_client(config)


@pytest.mark.parametrize("resource_type", list(REQUIRED_ACLS))
def test_error_names_missing_acl(broker, fleet, sasl_settings, resource_type):
    config = prepare_config(broker, fleet, kafka=sasl_settings | {"password": PASSWORD})
    grant_acls(broker, config, omitted_type=resource_type)
    type_name = resource_type.name.title().replace("_", "")
    with (
        pytest.raises(UserError, match=f"denied access.*{type_name}"),
        clients.translate_kafka_errors(config),
    ):
        run_worker_to_end(config)


def test_wrong_password_exits_without_printing_it(broker, fleet, sasl_settings, tmp_path):
    config_file = write_config_file(prepare_config(broker, fleet), tmp_path)
    variables = {f"SENSORCAST_KAFKA__{key.upper()}": value for key, value in sasl_settings.items()}
    variables["SENSORCAST_KAFKA__PASSWORD"] = "wrong-horse"
    result = subprocess.run(
        [sys.executable, "-m", "stream", "run", config_file],
        env=os.environ | variables, capture_output=True, text=True, timeout=60,
    )  # fmt: skip
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 2
    assert "Authentication failed for user 'alice'" in line
    assert "wrong-horse" not in line


def test_mutual_tls_requires_valid_certificates(broker, fleet, monkeypatch):
    tls = {
        "brokers": broker.mutual_tls_address,
        "security_protocol": "SSL",
        "ca_file": str(broker.certificate_file),
    }
    client_key = {
        "certificate_file": str(broker.certificate_file),
        "key_file": str(broker.key_file),
    }
    config = prepare_config(broker, fleet, kafka=tls | client_key)
    send_fleet_rows(broker, config, fleet, 0, 5)
    run_worker_to_end(config)
    wait_until(lambda: len(broker.read_json(f"{config.name}.scores")) == 30)

    monkeypatch.setattr(clients, "_CONNECT_TIMEOUT_MS", 1000)
    with pytest.raises(UserError, match="Cannot reach Kafka"):
        prepare_all_topics(broker.make_config(kafka=tls))
    with pytest.raises(UserError, match="certificate verify failed"):
        prepare_all_topics(broker.make_config(kafka=tls | client_key | {"ca_file": None}))
    with pytest.raises(UserError, match=r"Cannot load kafka\.ca_file"):
        prepare_all_topics(broker.make_config(kafka=tls | {"ca_file": "absent.pem"}))


def test_error_names_unreachable_broker_and_cause(broker, monkeypatch):
    monkeypatch.setattr(clients, "_CONNECT_TIMEOUT_MS", 500)
    (port,) = find_free_ports(1)
    with pytest.raises(UserError, match=f"127.0.0.1:{port}.*ECONNREFUSED"):
        prepare_all_topics(broker.make_config(kafka={"brokers": f"127.0.0.1:{port}"}))
