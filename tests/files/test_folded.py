"""Exports of a run whose middle is known only by its totals."""

import shutil
from pathlib import Path

import pytest

import stepring
from stepring.cli._files import export_file, import_files
from stepring.cli._send import send_with_progress
from support.collector import Collector

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def folded():
    report = stepring.open_run(shutil.copytree(GOLDEN / "v1-folded/run", "run")).report()
    return report["folded"]["events"]


@pytest.mark.parametrize("output", ["out.jsonl", "out/"])
def test_folded_events_are_missing_once_imported(folded, output):
    export_file(Path("run"), None, output)
    import_files([output], "imported")
    report = stepring.open_run("imported").report()
    assert (report["events"]["missing"], report["complete"]) == (folded, False)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "perfetto", "dftracer", "otlp"])
def test_each_export_says_how_many_events_it_lacks(folded, form, capsys):
    if form == "otlp":
        with Collector("http/protobuf") as collector:
            send_with_progress(Path("run"), collector.endpoint, "http/protobuf", again=False)
    else:
        export_file(Path("run"), form, "out")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"{folded:,} events are not in this export")


def test_an_export_with_every_event_says_nothing(capsys):
    export_file(Path(shutil.copytree(GOLDEN / "v1/run", "run")), None, "out.jsonl")
    assert capsys.readouterr().err == ""
