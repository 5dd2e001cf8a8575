"""The SDK's configuration. Nothing here starts a recorder, so no endpoint is contacted."""

import json
import os
from pathlib import Path

import pytest

from stepring.config._options import check_options, resolve_settings
from stepring.hyperpod import AutoInstrumentor, Config, ExporterType, FrameworkType, OTLPConfig
from stepring.hyperpod._auto import lightning_callback
from stepring.hyperpod._setup import resolve
from support.processes import run_script

FILE = Path("sagemaker-hyperpod-observability.json")


def settings(config=None):
    return resolve_settings(check_options(resolve(config).options), os.environ)


def collector(config=None):
    logs = settings(config).destinations["logs"]
    return logs["url"], logs["protocol"], logs["timeout"]


@pytest.mark.parametrize(
    "config", [None, Config(exporters=[]), Config(otlp_config=OTLPConfig("127.0.0.1:1"))]
)
def test_with_no_exporter_named_events_go_to_stdout(config):
    assert (settings(config).options.exporters, settings(config).destinations) == (("stdout",), {})


def test_the_default_collector_is_the_clusters_in_plain_grpc():
    host = "hyperpod-otel-collector.hyperpod-observability:4317"
    assert collector(Config(exporters=[ExporterType.OTLP])) == (f"http://{host}", "grpc", 10)


def test_code_beats_the_environment_which_beats_the_file(monkeypatch):
    otlp = {"endpoint": "127.0.0.1:1", "timeout": 3, "insecure": False}
    FILE.write_text(json.dumps({"exporters": "otlp", "auto_instrument": True, "otlp_config": otlp}))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:9")
    assert collector() == ("https://127.0.0.1:1", "grpc", 3)
    assert resolve(None).auto_instrument

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:2")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "4000")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_INSECURE", "true")
    monkeypatch.setenv("HYPERPOD_OBSERVABILITY_AUTO_INSTRUMENT", "false")
    assert collector() == ("http://127.0.0.1:2", "grpc", 4)
    assert not resolve(None).auto_instrument

    assert collector(Config(otlp_config=OTLPConfig(timeout=5))) == ("http://127.0.0.1:2", "grpc", 5)
    code = Config(auto_instrument=True, otlp_config=OTLPConfig("127.0.0.1:3", 6, False))
    assert collector(code) == ("https://127.0.0.1:3", "grpc", 6)
    assert resolve(code).auto_instrument

    monkeypatch.setenv("STEPRING_EXPORTERS", "none")
    assert settings().options.exporters == ()


def test_steprings_own_file_comes_between_the_sdks_and_the_defaults(monkeypatch):
    Path("own.json").write_text('{"endpoint": "127.0.0.1:1", "timeout": 2}')
    monkeypatch.setenv("STEPRING_CONFIG", "own.json")
    FILE.write_text('{"otlp_config": {"timeout": 3}, "exporters": ["otlp"]}')
    assert collector() == ("http://127.0.0.1:1", "grpc", 3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"exporter": ["otlp"]}', ["'exporter'", "Did you mean 'exporters'?"]),
        ('{"otlp_config": {"endpont": 1}}', ["otlp_config", "'endpont'", "mean 'endpoint'?"]),
        ('{"frameworks": ["lightning"]}', ["frameworks", "mean 'pytorch_lightning'?"]),
        ('{"exporters": [["otlp"]]}', ["exporters", "otlp, stdout"]),
        ('{"exporters": 1}', ["exporters must be a list"]),
        ('{"auto_instrument": "maybe"}', ["auto_instrument must be true or false"]),
        ('{"otlp_config": "127.0.0.1:1"}', ["otlp_config must hold endpoint"]),
        ('{"otlp_config": {"timeout": -1}}', ["otlp_config.timeout must be a number"]),
        ('{"exporters": ["otlp"],}', ["not valid JSON", "line 1"]),
        ("[]", ["one JSON object"]),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_key(content, words):
    FILE.write_text(content)
    for attempt in (AutoInstrumentor.create, lightning_callback):
        with pytest.raises(ValueError, match=FILE.name) as raised:
            attempt()
        assert [word for word in words if word not in str(raised.value)] == []


def test_bad_values_in_code_are_refused_where_they_are_written():
    with pytest.raises(ValueError, match=r"Config's exporters.*Did you mean 'otlp'"):
        Config(exporters=["oltp"])
    with pytest.raises(ValueError, match="OTLPConfig's timeout"):
        OTLPConfig(timeout="soon")


def test_a_framework_that_is_left_out_has_no_callback():
    FILE.write_text('{"frameworks": ["keras"]}')
    assert lightning_callback() is None
    with pytest.raises(ValueError, match="leave out 'pytorch_lightning'"):
        AutoInstrumentor.create().get_adapter(FrameworkType.PYTORCH_LIGHTNING)


def test_the_sdks_submodules_import_under_the_new_package_name():
    run_script("""
        from stepring.hyperpod.common.types import ExporterType
        from stepring.hyperpod.config.config_models import OTLPConfig
        from stepring.hyperpod.core.event_processor import EventProcessor
        from stepring.hyperpod.instrumentors.manual_instrumentor import ManualInstrumentor
        import stepring.hyperpod.common.types

        for each in (ExporterType, OTLPConfig, EventProcessor, ManualInstrumentor):
            assert each is getattr(stepring.hyperpod, each.__name__)
        assert stepring.hyperpod.common.types.ExporterType is ExporterType
    """)
