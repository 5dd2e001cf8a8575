import base64
import json
import subprocess
import sys

import pytest

from stepring import _warn
from stepring.config import _destinations
from stepring.config._destinations import (
    describe_endpoint,
    endpoint_is_set,
    require_transport,
    resolve_destinations,
    resource_attributes,
)


@pytest.fixture(autouse=True)
def _no_warnings_given_yet(monkeypatch):
    monkeypatch.setattr(_warn, "_given", set())


def otlp(**variables):
    return {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in variables.items()}


def logs(endpoint=None, protocol=None, environ=None, **arguments):
    return resolve_destinations(endpoint, protocol, environ or {}, **arguments)["logs"]


def urls(destinations):
    return {signal: destination["url"] for signal, destination in destinations.items()}


def test_defaults_are_opentelemetrys_and_survive_json():
    destinations = resolve_destinations(None, None, otlp(ENDPOINT="", PROTOCOL=" "))
    assert list(destinations) == ["logs", "traces", "metrics"]
    assert json.loads(json.dumps(destinations))["traces"] == {
        "url": "http://localhost:4318/v1/traces",
        "protocol": "http/protobuf",
        "headers": {},
        "timeout": 10.0,
        "compression": "none",
        "certificate": None,
        "client_certificate": None,
        "client_key": None,
    }
    assert logs(protocol="grpc")["url"] == "http://localhost:4317"


@pytest.mark.parametrize(
    ("endpoint", "protocol", "url", "chosen"),
    [
        ("http://c:4317", None, "http://c:4317", "grpc"),
        ("http://c:4317", "HTTP/protobuf", "http://c:4317/v1/logs", "http/protobuf"),
        ("https://C/otlp/", None, "https://c/otlp/v1/logs", "http/protobuf"),
        ("http://c/a?key=1", None, "http://c/a/v1/logs?key=1", "http/protobuf"),
        ("c:4317", None, "https://c:4317", "grpc"),
        ("http://[::1]:9/ignored", "grpc", "http://[::1]:9", "grpc"),
    ],
)
def test_an_endpoint_gives_the_url_and_protocol(endpoint, protocol, url, chosen):
    destination = logs(endpoint, protocol)
    assert (destination["url"], destination["protocol"]) == (url, chosen)


def test_insecure_counts_only_without_a_scheme():
    assert logs("c:4317", environ=otlp(INSECURE="TRUE"))["url"] == "http://c:4317"
    assert logs("c:4317", environ=otlp(INSECURE="1"))["url"] == "https://c:4317"
    assert logs("c:4317", environ=otlp(INSECURE="true"), insecure=False)["url"] == "https://c:4317"
    assert logs("https://c:4317", insecure=True)["url"] == "https://c:4317"


def test_a_signals_own_variable_wins_and_its_endpoint_is_used_as_given():
    environ = otlp(
        ENDPOINT="http://all",
        TRACES_ENDPOINT="http://traces",
        COMPRESSION="GZIP",
        TRACES_COMPRESSION="none",
    )
    destinations = resolve_destinations(None, None, environ | {"OTEL_METRICS_EXPORTER": "None"})
    assert urls(destinations) == {"logs": "http://all/v1/logs", "traces": "http://traces/"}
    assert [each["compression"] for each in destinations.values()] == ["gzip", "none"]


def test_an_endpoint_for_one_signal_does_not_send_the_others_to_localhost():
    environ = otlp(TRACES_ENDPOINT="http://traces/in")
    assert endpoint_is_set(environ)
    assert not endpoint_is_set(otlp(ENDPOINT=""))
    assert urls(resolve_destinations(None, None, environ)) == {"traces": "http://traces/in"}


def test_arguments_beat_variables():
    environ = otlp(
        LOGS_ENDPOINT="http://variable", LOGS_PROTOCOL="grpc", TIMEOUT=500, HEADERS="a=1,b=2"
    )
    destination = logs("http://code", "http/protobuf", environ, headers={"B": "3"}, timeout=2)
    assert destination["url"] == "http://code/v1/logs"
    assert destination["headers"] == {"a": "1", "b": "3"}
    assert destination["timeout"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"protocol": "http/json"}, "protocol must be 'grpc' or 'http/protobuf', not 'http/json'"),
        ({"endpoint": ""}, "endpoint must look like http://host:4318"),
        ({"endpoint": 4317}, "of type int"),
        ({"endpoint": "ftp://u:hunter2@c"}, "another scheme"),
        ({"endpoint": "http://u:hunter2"}, "no valid host and port"),
        ({"endpoint": "http://a..b"}, "no valid host and port"),
        ({"endpoint": "http://u:12/hunter2@c"}, "percent-encode"),
        ({"headers": "a=hunter2"}, "headers must map names to values"),
        ({"headers": {"a": "hunter2\r\nb: c"}}, "printable ASCII"),
        ({"headers": {"Authorization: hunter2": ""}}, "names made of"),
        ({"headers": {"Content-Length": "1"}}, "belongs to the protocol"),
        ({"timeout": -1}, "timeout must be a number of seconds"),
        ({"timeout": float("nan")}, "timeout must be a number of seconds"),
        ({"insecure": "yes"}, "True or False"),
    ],
)
def test_a_bad_argument_raises_without_quoting_a_secret(arguments, message):
    with pytest.raises(ValueError, match=message) as raised:
        logs(**arguments)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ENDPOINT", "http://u:hunter2"),
        ("PROTOCOL", "http/json"),
        ("TIMEOUT", "-5"),
        ("TIMEOUT", "soon"),
        ("COMPRESSION", "zstd"),
        ("CERTIFICATE", "/no/such/file"),
        ("CLIENT_KEY", "-----BEGIN hunter2"),
        ("CLIENT_KEY", __file__),
    ],
)
def test_a_bad_variable_is_ignored_with_one_warning(name, value, capsys):
    assert logs(environ=otlp(**{name: value})) == logs()
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"ignoring OTEL_EXPORTER_OTLP_{name}" in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    ("value", "seconds", "warned"), [(2500, 2.5, False), (0, None, False), (10, 10, True)]
)
def test_the_timeout_is_milliseconds_unless_it_must_mean_seconds(value, seconds, warned, capsys):
    assert logs(environ=otlp(TIMEOUT=value))["timeout"] == seconds
    assert ("taking it as seconds" in capsys.readouterr().err) == warned


def test_valid_headers_survive_a_malformed_one(capsys):
    headers = "Authorization=Bearer a+b, x-key = c%20d== ,hunter2,x-bad=a%0Ahunter2,"
    assert logs(environ=otlp(HEADERS=headers))["headers"] == {
        "authorization": "Bearer a+b",
        "x-key": "c d==",
    }
    (warning,) = capsys.readouterr().err.splitlines()
    assert "entry 3" in warning
    assert "hunter2" not in warning


def test_credentials_in_the_url_become_a_header_and_are_not_described():
    destination = logs("https://me:p%2Fw@c:1/otlp?token=hunter2")
    assert destination["headers"] == {
        "authorization": "Basic " + base64.b64encode(b"me:p/w").decode()
    }
    assert describe_endpoint(destination) == "https://c:1/otlp/v1/logs"


def test_file_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "both.pem").touch()
    destination = logs(environ=otlp(CERTIFICATE="both.pem", CLIENT_CERTIFICATE="both.pem"))
    for key in ("certificate", "client_certificate", "client_key"):
        assert destination[key] == str(tmp_path / "both.pem")


def test_the_service_name_wins_over_resource_attributes():
    environ = {"OTEL_RESOURCE_ATTRIBUTES": "service.name=a, team=x%2Cy", "OTEL_SERVICE_NAME": "b"}
    assert resource_attributes(environ) == {"service.name": "b", "team": "x,y"}


@pytest.mark.parametrize("value", ["a=1,b", "a=1,=2", "a=1,b=%FF", "a=1,b=\udcff"])
def test_one_bad_resource_attribute_discards_them_all(value, capsys):
    assert resource_attributes({"OTEL_RESOURCE_ATTRIBUTES": value}) == {}
    assert "ignoring OTEL_RESOURCE_ATTRIBUTES" in capsys.readouterr().err


def test_only_grpc_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    require_transport(resolve_destinations(None, "http/protobuf", {}))
    with pytest.raises(ImportError, match="`otlp` extra: pip install grpcio"):
        require_transport(resolve_destinations(None, "grpc", {}))


def test_resolving_imports_no_network_library():
    script = (
        f"import sys, {_destinations.__name__} as d\n"
        "d.require_transport(d.resolve_destinations('c:4317', None, {}))\n"
        "print(*{'grpc', 'ssl', 'http.client', 'socket'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
