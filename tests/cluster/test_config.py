"""What `stepring cluster-config` writes, refuses and keeps."""

import base64
import json
import stat
from pathlib import Path

import pytest
import yaml

from stepring.cluster._config import write_cluster_config
from stepring.cluster._plan import make_plan
from support.processes import run_stepring

URL = "http://127.0.0.1:9090/api/v1/write"
AMAZON = "https://aps-workspaces.eu-west-1.amazonaws.com/workspaces/ws-1"
OUT = Path("out")
DATA_SOURCE = "grafana/provisioning/datasources/stepring.yaml"


def write(url=URL, force=False, **options):
    return "\n".join(write_cluster_config(make_plan(url, **options), OUT, force))


def load(path):
    return yaml.safe_load((OUT / path).read_text())


def files():
    return {str(p.relative_to(OUT)): p.read_text() for p in OUT.rglob("*") if p.is_file()}


def test_the_command_lists_each_file_that_it_wrote():
    shown = run_stepring(
        *("cluster-config", "--remote-write-url", URL, "--role", "Controller", "-o", OUT)
    ).stdout
    listed = {line.split()[0] for line in shown.split("\n\n")[0].splitlines()[1:]}
    assert listed == files().keys() - {".stepring-written.json"}
    assert "stepring-otel-collector stepring-node-exporter stepring-slurm-exporter\n" in shown


@pytest.mark.parametrize(
    ("options", "ports"),
    [
        ({}, {"node": 9100, "dcgm": 9400, "efa": 9109, "stepring": 9464}),
        ({"role": "controller"}, {"node": 9100, "slurm": 9341}),
        ({"role": "login"}, {"node": 9100}),
        ({"without": ["efa", "DCGM"], "ports": ["stepring=7"]}, {"node": 9100, "stepring": 7}),
    ],
)
def test_the_collector_and_the_agent_scrape_the_exporters_of_the_role(options, ports):
    write(**options)
    collector = load("otel-collector.yaml")["receivers"]["prometheus"]["config"]
    for config in (collector, load("prometheus-agent.yaml")):
        targets = {
            job["job_name"]: job["static_configs"][0]["targets"] for job in config["scrape_configs"]
        }
        assert targets == {name: [f"127.0.0.1:{port}"] for name, port in ports.items()}
    units = {path.name.split("-")[1] for path in OUT.glob("systemd/*-exporter.service")}
    assert units == ports.keys() - {"stepring"}


@pytest.mark.parametrize("forward", [None, "https://serve.example:4318"])
def test_the_collector_takes_every_signal_and_uses_just_what_it_defines(forward):
    write(forward=forward)
    config = load("otel-collector.yaml")
    pipelines = config["service"]["pipelines"]
    for kind in ("receivers", "processors", "exporters"):
        assert {name for each in pipelines.values() for name in each[kind]} == config[kind].keys()
    pushed = {name.split("/")[0] for name, each in pipelines.items() if "otlp" in each["receivers"]}
    assert pushed == {"metrics", "logs", "traces"}
    (sink,) = pipelines["logs"]["exporters"]
    assert config["exporters"][sink].get("endpoint") == forward
    assert ("OTEL_LOGS_EXPORTER=none" in files()["job.env"]) == (forward is None)


@pytest.mark.parametrize(
    ("ports", "clash"),
    [([], True), (["otlp-http=1"], True), (["otlp-http=1", "otlp-grpc=2"], False)],
)
def test_the_service_of_the_collectors_package_gives_way_if_it_has_our_ports(ports, clash):
    shown = write(ports=ports)
    unit = files()["systemd/stepring-otel-collector.service"].splitlines()
    assert "Conflicts=stepring-prometheus-agent.service" in unit
    assert ("Conflicts=otelcol-contrib.service" in unit) == clash
    assert ("disable --now otelcol-contrib" in shown.partition("systemctl enable")[0]) == clash


def test_sigv4_reaches_the_collector_the_agent_and_grafana():
    # Only parsed: a program given these files would go looking for AWS credentials.
    write(f"{AMAZON}/api/v1/remote_write", sigv4_region="eu-west-1")
    collector = load("otel-collector.yaml")
    name = collector["exporters"]["prometheus_remote_write"]["http"]["auth"]["authenticator"]
    assert collector["extensions"][name] == {"region": "eu-west-1", "service": "aps"}
    assert collector["service"]["extensions"] == [name]
    assert load("prometheus-agent.yaml")["remote_write"][0]["sigv4"] == {"region": "eu-west-1"}
    (source,) = load(DATA_SOURCE)["datasources"]
    assert (source["url"], source["jsonData"]["sigV4Region"]) == (AMAZON, "eu-west-1")


def test_advanced_only_adds_fields_and_each_row_has_three_columns():
    def rows(**options):
        write(**options)
        return [line.split(", ") for line in files()["dcgm-counters.csv"].splitlines()[1:]]

    basic, advanced = rows(), rows(advanced=True)
    assert "DCGM_FI_DEV_NVLINK_COUNT_RX_ERRORS" in {row[0] for row in advanced}
    assert advanced[: len(basic)] == basic != advanced
    assert len({field for field, _, _ in advanced}) == len(advanced)
    assert {kind for _, kind, _ in advanced} == {"gauge", "counter"}


@pytest.mark.parametrize(
    ("url", "query"),
    [
        ("https://p.example/api/v1/write", "https://p.example"),
        (" HTTP://[::1]:9090/prom/api/v1/write/\n", "http://[::1]:9090/prom"),
        ("https://mimir.example/api/v1/push", None),
        ("https://p.example/api/v1/write?key=1", None),
        ("https://vm.example/insert/0/prometheus/api/v1/write", None),
    ],
)
def test_the_query_url_is_derived_only_where_the_path_tells_it(url, query):
    shown = write(url)
    if query:
        assert load(DATA_SOURCE)["datasources"][0]["url"] == query
    assert (DATA_SOURCE not in files()) == ("Give --query-url" in shown) == (query is None)


def test_a_dollar_is_doubled_for_the_readers_that_expand_it():
    write("https://p.example/${HOME}/'\"%25/api/v1/write")
    exporter = load("otel-collector.yaml")["exporters"]["prometheus_remote_write"]
    assert exporter["http"]["endpoint"] == "https://p.example/$${HOME}/'\"%25/api/v1/write"
    assert load(DATA_SOURCE)["datasources"][0]["url"] == "https://p.example/$${HOME}/'\"%25"
    assert "/${HOME}/" in load("prometheus-agent.yaml")["remote_write"][0]["url"]
    assert not any("p.example" in text for path, text in files().items() if "systemd" in path)


def test_a_password_is_only_in_private_files_and_is_never_shown():
    shown = write("http://me:hunter$2%0A%40@p.example/api/v1/write")
    encoded = base64.b64encode(b"me:hunter$2\n@").decode()
    holders = {path for path, text in files().items() if "hunter" in text or encoded in text}
    assert holders == {"otel-collector.yaml", "prometheus-agent.yaml", DATA_SOURCE}
    assert {stat.S_IMODE((OUT / path).stat().st_mode) for path in holders} == {0o600}
    assert "hunter" not in shown
    assert "unencrypted" in shown
    (remote_write,) = load("prometheus-agent.yaml")["remote_write"]
    assert remote_write["url"] == "http://p.example/api/v1/write"
    assert remote_write["basic_auth"] == {"username": "me", "password": "hunter$2\n@"}
    (source,) = load(DATA_SOURCE)["datasources"]
    assert source["secureJsonData"] == {"basicAuthPassword": "hunter$$2\n@"}


@pytest.mark.parametrize(
    "saved", [b"to$ken", b"\xef\xbb\xbfto$ken\r\n\r\n", "to$ken\r\n".encode("utf-16")]
)
def test_a_token_is_read_however_it_was_saved(saved):
    Path("token").write_bytes(saved)
    write(forward="https://serve.example", forward_token_file=Path("token"))
    headers = load("otel-collector.yaml")["exporters"]["otlp_http"]["headers"]
    assert headers == {"Authorization": "Bearer to$$ken"}
    assert stat.S_IMODE((OUT / "otel-collector.yaml").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": "me:hunter@p.example/write"}, "begins with http"),
        ({"url": "https:///write"}, "needs a host"),
        ({"url": "https://p.example:99999/"}, "needs a host"),
        ({"url": "https://[::1/"}, "needs a host"),
        ({"url": "https://me:1/hunter@p.example/"}, "percent-encode"),
        ({"url": "https://p.example/a\nb: c"}, "not printable"),
        ({"url": "https://p.example/100%"}, "stray %"),
        ({"url": "https://:hunter@p.example/"}, "user:password@"),
        ({"url": URL + "x" * 3000}, "over 2048"),
        ({"sigv4_region": "us-east-1a"}, "such as us-west-2"),
        ({"sigv4_region": ""}, "such as us-west-2"),
        ({"url": AMAZON, "sigv4_region": "us-east-1"}, "workspace is in eu-west-1"),
        ({"url": AMAZON}, "--sigv4-region eu-west-1"),
        ({"url": "https://me:hunter@p.example/", "sigv4_region": "us-east-1"}, "either"),
        ({"role": "worker"}, "controller, compute, login"),
        ({"without": ["node"]}, "dcgm, efa, slurm"),
        ({"ports": ["9100"]}, "NAME=PORT"),
        ({"ports": ["node=0"]}, "NAME=PORT"),
        ({"ports": ["node=4318"]}, "node and otlp-http both"),
        ({"image": "a b"}, "--image"),
        ({"query_url": "https://p.example/api/v1/query"}, "base URL"),
        ({"forward": "http://serve.example:4317"}, "gRPC"),
        ({"forward": "http://localhost:4318"}, "to itself"),
        ({"forward_token_file": Path("token")}, "needs --forward"),
        ({"forward": "https://s.example", "forward_token_file": Path("/dev/null")}, "one token"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, words):
    with pytest.raises(ValueError, match=words) as refusal:
        write(**options)
    assert "hunter" not in str(refusal.value)
    assert not OUT.exists()


@pytest.mark.parametrize("record", [None, "{", "[]"])
def test_an_edited_file_stops_the_whole_write_until_forced(record):
    write()
    (OUT / "alerts.yaml").write_text("mine")
    if record:
        (OUT / ".stepring-written.json").write_text(record)
    before = files()
    with pytest.raises(ValueError, match=r"alerts\.yaml.*--force"):
        write(advanced=True)
    assert files() == before
    write(advanced=True, force=True)
    assert "groups" in load("alerts.yaml")


def test_new_options_replace_and_remove_unedited_files_and_keep_edited_ones():
    write()
    (OUT / "dcgm-counters.csv").write_text("mine")
    shown = write(role="login")
    assert "dcgm" not in files()["prometheus-agent.yaml"]
    assert "Removed systemd/stepring-efa-exporter.service" in shown
    assert "systemd/stepring-efa-exporter.service" not in files()
    assert "Kept dcgm-counters.csv" in shown
    assert files()["dcgm-counters.csv"] == "mine"


def test_a_record_cannot_have_a_file_outside_the_directory_removed():
    write()
    record = json.loads(files()[".stepring-written.json"])
    Path("copy.yaml").write_text(files()["alerts.yaml"])
    record["../copy.yaml"] = record["alerts.yaml"]
    (OUT / ".stepring-written.json").write_text(json.dumps(record))
    write()
    assert Path("copy.yaml").exists()


def test_a_file_in_the_place_of_a_directory_is_refused():
    OUT.mkdir()
    (OUT / "kubernetes").write_text("mine")
    with pytest.raises(ValueError, match="kubernetes is not a directory"):
        write(force=True)
    assert files() == {"kubernetes": "mine"}
