from types import SimpleNamespace

import pytest

from stream.config import Config
from stream.errors import UserError
from stream.kafka import oauth
from stream.kafka.clients import BrokerUnreachableError, translate_kafka_errors
from stream.kafka.security import build_security_settings
from testkit.broker import PASSWORD, USER
from testkit.token_server import TokenServer


def make_config(token_url, **settings):
    defaults = {
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "OAUTHBEARER",
        "username": USER,
        "password": PASSWORD,
        "oauth": {"token_url": token_url, "scope": "read write"},
    }
    return Config.from_settings({"kafka": defaults | settings})


def fetch_token(config):
    with translate_kafka_errors(config):
        return build_security_settings(config.kafka)["sasl_oauth_token_provider"].token()


def test_token_is_shared_refreshed_and_kept_during_an_outage(token_server, monkeypatch):
    def fetch_token_at(seconds):
        monkeypatch.setattr(oauth, "time", SimpleNamespace(monotonic=lambda: seconds))
        return fetch_token(make_config(token_server.url))

    first_token = fetch_token_at(0)
    assert fetch_token_at(1700) == first_token
    assert token_server.requests == [{"grant_type": "client_credentials", "scope": "read write"}]
    second_token = fetch_token_at(1900)
    assert second_token != first_token
    token_server.response = (503, b"")
    assert fetch_token_at(5000) == second_token
    with pytest.raises(BrokerUnreachableError, match="returned HTTP 503"):
        fetch_token_at(5600)


@pytest.mark.parametrize(
    ("response", "error_pattern"),
    [(None, "HTTP 401 for client 'alice'"), ((200, b"hunter2"), "no valid access_token")],
)
def test_error_does_not_quote_the_response(token_server, response, error_pattern):
    token_server.response = response
    with pytest.raises(UserError, match=error_pattern) as error:
        fetch_token(make_config(token_server.url, password="hunter2"))
    assert "hunter2" not in str(error.value)


def test_secret_for_a_loopback_endpoint_bypasses_the_proxy(token_server, monkeypatch):
    with TokenServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert fetch_token(make_config(token_server.url))
    assert not proxy.requests


@pytest.mark.parametrize(
    "url",
    [None, "http://login.test/token", "http://localhost.test", "https://a:hunter2@login.test"],
)
def test_token_url_must_protect_the_secret(url):
    with pytest.raises(UserError, match=r"oauth\.token_url") as error:
        make_config(url)
    assert "hunter2" not in str(error.value)
