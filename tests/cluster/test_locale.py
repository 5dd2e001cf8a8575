"""What is written for a cluster, and read from it, is UTF-8 where the locale is ASCII."""

from pathlib import Path

from support.collector import Collector
from support.processes import run_script

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
# Any text file that is opened with the locale's encoding is then an error.
STRICT = ASCII | {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "error::EncodingWarning"}


def test_configs_and_counters_files_do_not_depend_on_the_locale():
    Path("counters.csv").write_text("DCGM_FI_DEV_MEMORY_TEMP, gauge, Heat (in °C).", "utf-8")
    script = r"""
        from pathlib import Path
        from stepring.cluster._config import write_cluster_config
        from stepring.cluster._plan import make_plan
        from stepring.devices._dcgm_counters import read_counters

        for _ in range(2):  # the second reads what the first wrote
            write_cluster_config(make_plan("http://127.0.0.1:1/write"), Path("out"))
        (extra,) = read_counters("counters.csv", (), print).values()
        assert extra.metric.unit == "\u00b0C"
    """
    assert run_script(script, env=STRICT).stderr == ""


def test_metrics_keep_their_text_in_a_textfile_and_over_otlp():
    script = r"""
        import stepring

        options = {"flusher": "inline", "metrics_textfile_dir": "text", "shutdown_timeout": 20}
        with stepring.start(**options) as recorder, recorder.span("\u00c9TAPE"):
            pass
    """
    named = {"OTEL_SERVICE_NAME": "modèle", "OTEL_RESOURCE_ATTRIBUTES": "team=équipe"}
    with Collector() as collector:
        assert run_script(script, env=ASCII | collector.environ | named).stderr == ""
    resource = collector.metrics[-1].resource
    assert (resource["service.name"], resource["team"]) == ("modèle", "équipe")
    (textfile,) = Path("text").iterdir()
    assert 'span="ÉTAPE"'.encode() in textfile.read_bytes()
