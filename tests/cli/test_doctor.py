import re

import pytest

from support.collector import PROTOCOLS, Collector, Unauthenticated
from support.processes import run_stepring
from support.servers import free_ports


def doctor(code, **variables):
    return run_stepring("doctor", env={"COLUMNS": "400", **variables}, code=code).stdout


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_healthy_setup_passes_and_shows_where_each_setting_came_from(protocol, tmp_path):
    (tmp_path / "c.json").write_text('{"ring_mb": 2}')
    with Collector(protocol) as collector:
        output = doctor(
            0,
            OTEL_EXPORTER_OTLP_ENDPOINT=collector.endpoint,
            STEPRING_PROTOCOL=protocol,
            STEPRING_CONFIG="c.json",
        )
        assert collector.logs == []
    assert re.search(r"ring_mb +2 +c\.json", output)
    assert re.search(rf"endpoint +{collector.endpoint}\S* +OTEL_EXPORTER_OTLP_ENDPOINT", output)
    assert re.search(r"ok +flusher .* helper process", output)
    assert "takes traces" in output
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


def test_each_fault_is_named_with_its_remedy():
    output = doctor(
        1,
        STEPRING_SHM_DIR="/no/such/place",
        STEPRING_DIR="/proc/runs",
        STEPRING_ENDPOINT=f"http://127.0.0.1:{free_ports(1)[0]}",
    )
    assert re.search(r"FAIL +shared memory .*--shm-size", output)
    assert re.search(r"FAIL +run directory .*STEPRING_DIR", output)
    assert re.search(r"FAIL +endpoint .*refused", output)


def test_a_wrong_token_fails_without_being_shown():
    with Collector() as collector:
        collector.script(*[Unauthenticated(message="bad token s3cret-value")] * 3)
        output = doctor(
            1,
            STEPRING_ENDPOINT=collector.endpoint,
            OTEL_EXPORTER_OTLP_HEADERS="authorization=s3cret-value",
        )
    assert "OTEL_EXPORTER_OTLP_HEADERS" in output
    assert "s3cret" not in output


def test_a_bad_setting_fails():
    assert re.search("FAIL +settings +STEPRING_ON_FULL", doctor(1, STEPRING_ON_FULL="block"))
