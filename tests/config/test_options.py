import codecs
import json
import os

import pytest

import stepring
from stepring.config._options import check_options, resolve_settings


def settings(environ=None, **given):
    return resolve_settings(check_options(given), environ or {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flusher": "thread"}, "flusher must be 'process' or 'inline', not 'thread'"),
        ({"on_full": "block"}, "'drop' or 'wait'"),
        ({"protocol": "http/json"}, "'grpc' or 'http/protobuf'"),
        ({"exporters": ["jaeger"]}, "'otlp' and 'stdout'"),
        ({"ring_mb": 0}, "from 1 to 1,024"),
        ({"ring_mb": float("nan")}, "from 1 to 1,024"),
        ({"shutdown_timeout": -1}, "from 0 to"),
        ({"rank": -1}, "whole number"),
        ({"rank": 1.5}, "whole number"),
        ({"run": "../escape"}, "no '/'"),
        ({"run": ".."}, "directory's name"),
        ({"run": "x" * 300}, "200 bytes"),
        ({"dir": 3}, "path of a directory"),
        ({"disabled": "perhaps"}, "true or false"),
        ({"endpoint": "ftp://host"}, "http"),
        ({"endpont": "x"}, "Did you mean 'endpoint'"),
    ],
)
def test_a_wrong_option_raises_at_start_and_names_the_valid_values(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        stepring.start(**options)
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_variable_is_named():
    with pytest.raises(ValueError, match="STEPRING_RING_MB must be a number"):
        settings({"STEPRING_RING_MB": "lots"})


def test_code_beats_the_environment_which_beats_the_file(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"run": "file", "ring_mb": 2, "rank": 7, "endpoint": "http://f:1"}))
    environ = {
        "STEPRING_CONFIG": str(path),
        "STEPRING_RUN": "variable",
        "STEPRING_RING_MB": "3",
        "STEPRING_RANK": "",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://otel:4317",
    }
    options, sources, destinations = settings(environ, run="code", ring_mb=None)
    assert (options.run, options.ring_mb, options.rank, options.on_full) == ("code", 3, 7, "drop")
    assert [sources[name] for name in ("run", "ring_mb", "rank", "on_full")] == [
        *("code", "STEPRING_RING_MB", str(path), "default"),
    ]
    assert destinations["logs"]["url"] == "http://otel:4317"
    environ["STEPRING_ENDPOINT"] = "http://own:4318"
    assert settings(environ).destinations["logs"]["url"] == "http://own:4318/v1/logs"


def test_an_endpoint_turns_export_on_unless_it_is_turned_off():
    assert settings().destinations == {}
    assert settings(endpoint="http://h:1").options.exporters == ("otlp",)
    assert settings(endpoint="http://h:1", exporters=[]).destinations == {}
    assert settings({"OTEL_SDK_DISABLED": "TRUE"}, endpoint="http://h:1").destinations == {}
    assert settings({"STEPRING_EXPORTERS": "stdout, OTLP"}).options.exporters == ("otlp", "stdout")


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + b'\r\n{\r\n  "on_full": "wait"\r\n}\r\n\r\n',
        '{"on_full": "wait"}'.encode("utf-16"),
        b'{"On_Full": " WAIT ", "run": null}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content, tmp_path):
    (tmp_path / "c.json").write_bytes(content)
    assert settings({"STEPRING_CONFIG": "c.json"}).options.on_full == "wait"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"run": }', r"c\.json is not valid JSON.*line 1"),
        ("[]", "one JSON object"),
        ('{"ringmb": 4}', r"c\.json: unknown key 'ringmb'. Did you mean 'ring_mb'"),
        ('{"flusher": 1}', r"c\.json: flusher must be"),
        ('{"run": "a", "RUN": "b"}', "comes twice"),
        pytest.param(" " * (1 << 20) + "{}", "over 1 MiB", id="huge"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    if content is not None:
        (tmp_path / "c.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        settings({"STEPRING_CONFIG": "c.json"})


def test_a_later_change_of_directory_does_not_move_the_run(tmp_path):
    with stepring.start(dir="runs", run="job") as recorder:
        os.chdir("/")
        recorder.emit("E")
    assert stepring.open_run(tmp_path / "runs" / "job").report()["events"]["recorded"] == 3
