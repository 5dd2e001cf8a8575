"""The series of runs that are written here with chosen times, in both encodings."""

import sys
import time
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import stepring
from stepring import _core
from stepring.live._follower import Follower
from stepring.live._job_ledger import FEW_PROCESSES
from stepring.live._prometheus import exposition, format_points
from stepring.live._series import RunSeries
from stepring.model._series import BOUNDS_S, Histogram, Point
from stepring.otlp._metrics import encode_metrics
from support.collector import Collector, attributes_of
from support.processes import run_script

MS = 1_000_000
EPOCH = 1_700_000_000_000 * MS
NODE_A, NODE_B = "aaaaaaaa", "bbbbbbbb"
NAME = 'jöb "1"\\'


def series_of(path, prefix=""):
    return RunSeries(Follower(str(path), prefix=prefix, live=True))


def write(run, node, rank, spans, *, at_ms=0, about=None, dropped=0):
    """One process's life: `spans` are (name, milliseconds), one after another."""
    run.mkdir(exist_ok=True)
    stream = f"{node}{rank:04x}{at_ms:08x}"
    about = {"stepring.run": NAME, "process.pid": "7", "host.name": node, **(about or {})}
    appender = _core.Appender(str(run), stream, about, 1 << 20)
    appender.describe(rank=rank, steps_given=True, losses={"dropped": dropped})
    now = EPOCH + at_ms * MS
    appender.add(now, "PROCESS_START", None, {})
    for step, (name, length) in enumerate(spans):
        appender.add(now, f"{name}_START", step, {})
        now += length * MS
        appender.add(now, f"{name}_END", step, {})
    appender.commit()
    return stream


def scrape(*runs):
    samples = [
        sample
        for family in text_string_to_metric_families(exposition(runs).decode())
        for sample in family.samples
    ]
    assert {sample.labels.pop("job_name") for sample in samples} == {NAME}
    found = {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}
    assert len(found) == len(samples)
    return found


def test_the_jobs_figures_are_all_there_before_the_first_batch(tmp_path):
    write(tmp_path / "run", NODE_A, 0, [])
    found = scrape(series_of(tmp_path / "run", NODE_A))
    figures = {name: value for (name, *_), value in found.items() if name.startswith("training_")}
    names = """batch_count batch_time_ms validation_count validation_time_ms evaluation_passes
        evaluation_time_ms checkpoint_count checkpoint_saved_count checkpoint_sync_time_ms
        checkpoint_async_time_ms checkpoint_time_ms lost_step_count reprocessing_time_ms
        fault_detection_time_ms system_restart_time_ms auto_restart_downtime_ms manual_downtime_ms
        time_ms fault_count"""
    assert figures == {f"training_{name}": 0 for name in names.split()}
    assert found["stepring_spans_total", "0", "BATCH"] == 0
    assert ("stepring_step", "0") not in found


def test_only_the_node_with_the_lead_rank_gives_the_jobs_figures(tmp_path, monkeypatch):
    run = tmp_path / "run"
    write(run, NODE_A, 0, [("BATCH", 20)] * 3)
    other = write(run, NODE_B, 1, [("BATCH", 20), ("BATCH", 700)], dropped=4)
    first, second = series_of(run, NODE_A), series_of(run, NODE_B)
    second.note_export(other, 2, 1)

    opened, summary = [], _core.Summary
    with monkeypatch.context() as patch:
        patch.setattr(_core, "Summary", lambda *names: opened.append(names[1]) or summary(*names))
        found = scrape(second)
    assert opened == [other]
    assert not [name for name, *_ in found if name.startswith("training_")]
    assert found["stepring_span_seconds_total", "1", "BATCH"] == 0.72
    assert found["stepring_batch_duration_seconds_bucket", "0.025", "1"] == 1
    assert found["stepring_batch_duration_seconds_bucket", "1.0", "1"] == 2
    assert found["stepring_events_lost_total", "1", "dropped"] == 4
    assert found["stepring_export_lag_events", "1"] == 3
    assert found["stepring_export_rejected_total", "1"] == 1
    found = scrape(first)
    assert found["training_batch_time_ms",] == 60
    assert ("stepring_events_total", "1") not in found

    # The job starts again with the nodes' ranks swapped.
    write(run, NODE_B, 0, [("BATCH", 20)], at_ms=100_000)
    write(run, NODE_A, 1, [("BATCH", 20)], at_ms=100_001)
    assert ("training_batch_count",) not in scrape(first)
    figures = {key[0]: value for key, value in scrape(second).items() if "training_" in key[0]}
    assert figures == stepring.open_run(run).report()["metrics"]
    assert (figures["training_batch_count"], figures["training_fault_count"]) == (4, 1)


def test_rays_metrics_have_its_tags_and_the_series_are_limited(tmp_path):
    tags = {"ray_train_run_name": "tune", "ray_train_worker_world_rank": "0"}
    spans = [("RAY_REPORT", 1500), *((f"SPAN{number}", 1) for number in range(40))]
    stream = write(tmp_path / "run", NODE_A, 0, spans, about=tags)
    series = series_of(tmp_path / "run")
    series.note_export(stream, 0, 0)
    series.metric_failures = 0
    found = scrape(series)
    assert found["train_report_total_blocked_time_s", "0", "tune", "0"] == 1.5
    assert found["train_checkpoint_sync_total_time_s", "0", "tune", "0"] == 0
    assert found["stepring_omitted_span_names", "0"] == 4 + 41 - 32
    assert len(found) <= 62 + 97  # as docs/metrics.md says


def test_an_unreadable_run_or_a_copy_does_not_spoil_a_scrape(tmp_path):
    write(tmp_path / "run", NODE_A, 0, [("BATCH", 20)])
    (tmp_path / "file").touch()
    runs = [series_of(tmp_path / name) for name in ("run", "run", "file")]
    assert exposition(runs).count(b'\ntraining_batch_count{job_name="j') == 1


def test_a_large_jobs_figures_rest_until_a_rank_on_the_leads_node_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("stepring.live._job_ledger._SHARE_OF_A_CORE", 1e-9)
    run, now = tmp_path / "run", time.time_ns()
    run.mkdir()
    ranks = []
    for rank in range(FEW_PROCESSES + 1):
        stream = f"{NODE_B if rank else NODE_A}{rank:012x}"
        ranks.append(_core.Appender(str(run), stream, {"stepring.run": NAME}, 1 << 20))
        ranks[rank].describe(rank=rank, steps_given=True)
        ranks[rank].add(now, "PROCESS_START", None, {})
        ranks[rank].commit()
    series = series_of(run, NODE_A)

    def counts_after(*events):
        for name in events:
            ranks[0].add(time.time_ns(), name, None, {})
        ranks[0].commit()
        found = scrape(series)
        return found["training_batch_count",], found["stepring_spans_total", "0", "BATCH"]

    assert counts_after("BATCH_START", "BATCH_END") == (1, 1)
    assert counts_after("BATCH_START", "BATCH_END") == (1, 2)
    assert counts_after("PROCESS_END") == (2, 2)


def test_the_official_decoder_reads_from_otlp_what_prometheus_is_given(tmp_path):
    for rank in (0, 1):
        write(tmp_path / "run", NODE_A, rank, [("BATCH", 20), ("DATA", 3), ("BATCH", 400_000)])
    series = series_of(tmp_path / "run")
    now = EPOCH + 500_000 * MS
    encoded, items = encode_metrics(series.collect(), now)
    request = ExportMetricsServiceRequest.FromString(encoded)
    request.DiscardUnknownFields()
    assert request.ByteSize() == len(encoded)
    (group,) = request.resource_metrics
    assert attributes_of(group.resource) == {
        "stepring.run": NAME,
        "host.name": NODE_A,
        "service.instance.id": NODE_A,
    }
    (scope,) = group.scope_metrics
    assert (scope.scope.name, len(scope.metrics)) == ("stepring", items)

    found = {}
    for metric in scope.metrics:
        kind = metric.WhichOneof("data")
        data = getattr(metric, kind)
        assert (kind == "sum" and data.is_monotonic) == metric.name.endswith("_total")
        assert kind == "gauge" or data.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
        for point in data.data_points:
            assert point.time_unix_nano == now
            assert point.start_time_unix_nano == (0 if kind == "gauge" else EPOCH)
            labels = attributes_of(point)
            assert labels.pop("job_name") == NAME
            key = [labels[name] for name in sorted(labels)]
            if kind != "histogram":
                found[metric.name, *key] = point.as_double
                continue
            assert tuple(point.explicit_bounds) == BOUNDS_S
            found[f"{metric.name}_count", *key] = point.count
            found[f"{metric.name}_sum", *key] = point.sum
            for index, bound in enumerate([*map(str, point.explicit_bounds), "+Inf"]):
                found[f"{metric.name}_bucket", bound, *key] = sum(point.bucket_counts[: index + 1])
    assert found == scrape(series)


@pytest.mark.parametrize(
    ("wanted", "exporter", "warnings"),
    [("Delta", "otlp", 1), ("Cumulative", "otlp", 0), ("delta", "none", 0)],
)
def test_a_wish_for_deltas_gets_one_warning(wanted, exporter, warnings):
    env = {
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": wanted,
        "OTEL_METRICS_EXPORTER": exporter,
    }
    with Collector() as collector:
        script = "import stepring; stepring.start(flusher='inline').close()"
        errors = run_script(script, env=collector.environ | env).stderr
    assert errors.count("always cumulative") == warnings


def test_bad_options_and_a_missing_extra_are_refused_at_start(monkeypatch):
    for port in (0, 65_536, 80.5, True, "http"):
        with pytest.raises(ValueError, match="metrics_port must be a whole number from 1"):
            stepring.start(metrics_port=port)
    with pytest.raises(ValueError, match="metrics_host must be an IP address"):
        stepring.start(metrics_host="not an address")
    monkeypatch.delitem(sys.modules, "prometheus_client")
    monkeypatch.setattr("stepring.config._options.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="`prometheus` extra: pip install prometheus-client"):
        stepring.start(metrics_textfile_dir="textfiles")


def test_the_text_is_what_prometheus_client_writes():
    labels = {"rank": "3", "job_name": 'a "b"\\\n{é}\udcff'}
    up_to = [*range(len(BOUNDS_S)), 12_345_678]
    gauges = [0, 1e-9, -2.5, 1e21, float("nan"), float("inf")]
    points = [
        Point("stepring_events_total", labels, 123_456_789),
        Point("stepring_batch_duration_seconds", labels, Histogram(up_to, 0.5)),
        Point("stepring_attempts", {}, 2),
        *(Point("own", {"n": str(n)}, value, "Its\nhelp.") for n, value in enumerate(gauges)),
    ]
    families = {
        p.name: Metric(p.name.removesuffix("_total"), *reversed(p.kind_and_help)) for p in points
    }
    shown = labels | {"job_name": labels["job_name"][:-1] + "?"}
    families["stepring_events_total"].add_sample("stepring_events_total", shown, 123_456_789)
    name = "stepring_batch_duration_seconds"
    for bound, count in zip([*map(str, map(float, BOUNDS_S)), "+Inf"], up_to, strict=True):
        families[name].add_sample(f"{name}_bucket", shown | {"le": bound}, count)
    families[name].add_sample(f"{name}_count", shown, up_to[-1])
    families[name].add_sample(f"{name}_sum", shown, 0.5)
    for point in points[2:]:
        families[point.name].add_sample(point.name, point.labels, point.value)
    assert format_points(points) == generate_latest(SimpleNamespace(collect=families.values))
