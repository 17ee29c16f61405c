"""A single-node Apache Kafka broker on free ports, started with the script of `make kafka`."""

import itertools
import json
import os
import socket
import subprocess
import time
from pathlib import Path

from kafka import TopicPartition

from stream.config import Config
from stream.kafka import clients
from stream.kafka.admin import fetch_partition_counts
from stream.kafka.partition_reader import read_range

KAFKA_SCRIPT = Path(__file__).parents[1] / "deploy/kafka/run"
_PLUGIN_SOURCE = Path(__file__).with_name("ManagedServices.java")
USER, PASSWORD = "alice", "correct-horse-battery"
_SECURITY_PACKAGE = "org.apache.kafka.common.security"
_CREATE_CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=local "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
)


def find_free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


class Broker:
    """Listens at `address` (plaintext), `sasl_address` (SASL_SSL) and `mutual_tls_address`.

    Plaintext and mutual TLS clients are superusers. `USER` has only the ACLs that a test grants.
    OAUTHBEARER accepts unsigned tokens. ManagedServices.java adds MSK IAM and a topic policy.
    """

    def __init__(self, directory, heap_size="512m"):
        self._directory, self._heap_size, self._process = Path(directory), heap_size, None
        self._port, self._controller_port, sasl_port, mutual_tls_port = find_free_ports(4)
        self.address = f"127.0.0.1:{self._port}"
        self.sasl_address = f"127.0.0.1:{sasl_port}"
        self.mutual_tls_address = f"127.0.0.1:{mutual_tls_port}"
        self.certificate_file = self._directory / "certificate.pem"
        self.key_file = self._directory / "key.pem"
        self._plugin_directory = self._directory / "plugins"
        self._pipeline_names = (f"test{index}x" for index in itertools.count())
        subprocess.run(
            _CREATE_CERTIFICATE_COMMAND, shell=True, cwd=directory, check=True, capture_output=True
        )
        keystore = self.key_file.read_text() + self.certificate_file.read_text()
        (self._directory / "keystore.pem").write_text(keystore)
        jar_directory = subprocess.check_output([KAFKA_SCRIPT, "--fetch"], text=True).strip()
        (clients_jar,) = Path(jar_directory).glob("kafka-clients-*.jar")
        compiler_command = ["javac", "-J-XX:TieredStopAtLevel=1", "-cp", clients_jar]
        subprocess.run(
            [*compiler_command, "-d", self._plugin_directory, _PLUGIN_SOURCE], check=True
        )

    def _format_properties(self):
        return f"""
listeners=PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{self._controller_port},\
SASL_SSL://{self.sasl_address},SSL://{self.mutual_tls_address}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
ssl.keystore.type=PEM
ssl.keystore.location={self._directory}/keystore.pem
ssl.truststore.type=PEM
ssl.truststore.location={self.certificate_file}
listener.name.ssl.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512,OAUTHBEARER,AWS_MSK_IAM
listener.name.sasl_ssl.oauthbearer.sasl.jaas.config=\
{_SECURITY_PACKAGE}.oauthbearer.OAuthBearerLoginModule required \
unsecuredLoginStringClaim_sub="kafka";
listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms=3600000
listener.name.sasl_ssl.aws_msk_iam.sasl.jaas.config=ManagedServices$IamLoginModule required;
create.topic.policy.class.name=ManagedServices$TopicPolicy
listener.name.sasl_ssl.plain.sasl.jaas.config={_SECURITY_PACKAGE}.plain.PlainLoginModule required \
user_{USER}="{PASSWORD}";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={_SECURITY_PACKAGE}.scram.ScramLoginModule \
required;
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:CN=local
group.min.session.timeout.ms=1000
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=3000
log.cleaner.backoff.ms=1000
log.segment.delete.delay.ms=1000
"""

    def start(self):
        """Start the broker, and return `self` once it accepts connections."""
        variables = {
            "KAFKA_PORT": str(self._port),
            "KAFKA_CONTROLLER_PORT": str(self._controller_port),
            "KAFKA_DATA": str(self._directory),
            "KAFKA_PLUGINS": str(self._plugin_directory),
            "KAFKA_HEAP": self._heap_size,
            "KAFKA_PROPERTIES": self._format_properties(),
        }
        log_file = self._directory / "broker.log"
        with log_file.open("ab") as output:
            self._process = subprocess.Popen(
                [KAFKA_SCRIPT], env=os.environ | variables, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 180
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                with self.create_admin_client():
                    return self
            except clients.BrokerUnreachableError:
                continue
        self.stop()
        raise RuntimeError(f"The broker did not start:\n{log_file.read_text()[-3000:]}")

    def stop(self, kill=True):
        self._process.kill() if kill else self._process.terminate()
        self._process.wait()

    def restart(self):
        self.stop(kill=False)
        self.start()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def create_admin_client(self):
        return clients.create_admin_client(self.make_config("admin"))

    def make_config(self, name=None, **settings):
        """Return a config with the input topic `<name>-in`. By default, `name` is unique."""
        name = name or next(self._pipeline_names)
        defaults = {
            "name": name,
            "kafka": {"brokers": self.address},
            "input": {"topics": [f"{name}-in"]},
        }
        return Config.from_settings(defaults).with_overrides(settings)

    def create_topic(self, topic, partition_count=1, **settings):
        """Create `topic`. In the names of `settings`, `_` stands for `.`."""
        configs = {key.replace("_", "."): str(value) for key, value in settings.items()}
        with self.create_admin_client() as admin:
            topic_specs = {topic: {"num_partitions": partition_count, "configs": configs}}
            admin.create_topics(topic_specs, wait_for_metadata=True)

    def send_messages(self, topic, messages, **settings):
        """Send (key, value) or (key, value, partition) tuples. A dict is encoded as JSON."""
        with clients.create_producer(self.make_config("sender"), **settings) as producer:
            for key, value, *partition in messages:
                value = json.dumps(value) if isinstance(value, dict) else value
                key, value = (
                    field.encode() if isinstance(field, str) else field for field in (key, value)
                )
                producer.send(topic, value, key, partition=partition[0] if partition else None)

    def read_records(self, topic):
        """Return all committed records, ordered by partition and offset."""
        config = self.make_config("reader")
        with (
            clients.create_admin_client(config) as admin,
            clients.create_consumer(config, fetch_max_wait_ms=5) as consumer,
        ):
            partition_count = fetch_partition_counts(admin, [topic]).get(topic, 0)
            return [
                record
                for index in range(partition_count)
                for record in read_range(consumer, TopicPartition(topic, index))
            ]

    def read_json(self, topic):
        """Return the committed values, parsed as JSON."""
        return [json.loads(record.value) for record in self.read_records(topic)]
