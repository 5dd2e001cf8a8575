"""Work counts once, whatever the layout, the restarts or the way that the run was stored."""

import itertools
import json
import re

import pytest

import stepring
from stepring.goodput._peaks import peak_flops_of
from stepring.live import follow
from support.jobs import Script
from support.processes import run_stepring, wait_until
from support.samples import Meter, on
from support.serving import scrape, serve_process


def train(job, at, steps, step_s=0.5, **values):
    for step in steps:
        job.span("BATCH", at, at := at + step_s, step)
        job.emit(
            at, "METRICS", step, **{k: v(step) if callable(v) else v for k, v in values.items()}
        )
        if step % 1000 == 0:
            job.appender.commit()
    return at


def throughput(path="run"):
    return stepring.open_run(path).report()["throughput"]


def write_ranks(layouts, about=(), **values):
    for rank, layout in enumerate(layouts):
        with Script("run", 0, rank, **dict(about)) as job:
            if layout:
                job.emit(0, "RANK_LAYOUT", **layout)
            job.end(train(job, 10, range(20), **values))


def test_rates_are_over_the_steps_and_their_input_and_leave_out_the_rest():
    with Script("run", 0, **{"stepring.peak_flops": "1e12"}) as job:
        at = train(job, 30, range(10), samples=8, tokens=80, flops=2e11)
        job.span("CHECKPOINT", at, at := at + 7)
        job.emit(at, "VALIDATION_START")
        job.emit(at, "METRICS", 9, samples=1000, accuracy=0.5)
        job.emit(at := at + 9, "VALIDATION_END")
        job.span("DATA", at, at := at + 6)
        at = train(job, at, range(10, 20), samples=8, tokens=80, flops=2e11)
        job.emit(at, "BATCH_START", 20)
        job.emit(at, "METRICS", 20, samples=8)
        job.emit(at + 5, "PROCESS_LOST")
    report = stepring.open_run("run").report()
    assert report["throughput"] == {
        "samples_per_s": 10,
        "tokens_per_s": 100,
        "mfu": 0.25,
        "flops_per_s": 2.5e11,
        "samples": 160,
        "tokens": 1600,
        "inferred": [],
        "notes": [],
    }
    assert list(report["readings"]) == ["accuracy"]


def test_a_run_that_logs_nothing_has_no_figures():
    write_ranks([{}])
    report = stepring.open_run("run").report()
    assert (report["readings"], any(report["throughput"].values())) == ({}, False)


@pytest.mark.parametrize(
    ("axes", "batches", "note"),
    [
        (("dp", "tp"), 2, None),
        (("pp", "cp"), 1, None),
        (("dp_replicate", "dp_shard"), 4, None),
        (("model", "tp"), 2, "along 'model'"),
        ((), 4, "layout is unknown"),
    ],
)
def test_ranks_that_share_a_batch_count_it_once_and_add_their_flops(axes, batches, note):
    layouts = [dict(zip(axes, divmod(rank, 2), strict=False)) for rank in range(4)]
    write_ranks(layouts, {"stepring.peak_flops": "100"}, tokens=50, flops=20)
    found = throughput()
    assert (found["tokens_per_s"], found["flops_per_s"], found["mfu"]) == (100 * batches, 160, 0.4)
    assert [note in each for each in found["notes"]] == [True] * bool(note)


def test_shapes_are_not_trusted_along_an_unknown_axis():
    write_ranks([{"model": 0}, {"model": 1}], inferred=True, samples=4)
    assert throughput()["samples_per_s"] is None


@pytest.mark.parametrize(("losses", "samples"), [((2.5, 2.5), None), ((2.5, 2.6), 160)])
def test_with_no_layout_ranks_that_have_one_loss_may_share_a_batch(losses, samples):
    for rank, loss in enumerate(losses):
        with Script("run", 0, rank) as job:
            job.end(train(job, 10, range(20), inferred=True, samples=4, loss=loss))
    found = throughput()
    assert (found["samples"], "same loss" in found["notes"][0]) == (samples, samples is None)


def test_tokens_that_are_inferred_along_split_sequences_are_in_doubt():
    write_ranks([{"cp": 0}, {"cp": 1}], inferred=True, tokens=4)
    found = throughput()
    assert (found["tokens"], ["whole sequences" in each for each in found["notes"]]) == (80, [True])


def test_work_that_is_logged_in_few_batches_or_in_none_has_a_note():
    with Script("few", 0) as job:
        for step in range(0, 100, 10):
            at = train(job, 1 + step, range(step, step + 10), 1)
            job.emit(at, "METRICS", step + 9, tokens=5)
        job.end(at)
    with Script("none", 0) as job:
        job.emit(1, "METRICS", tokens=5)
        job.end(2)
    assert ["Some batches logged no tokens" in each for each in throughput("few")["notes"]] == [
        True
    ]
    assert ["no BATCH" in each for each in throughput("none")["notes"]] == [True]


def test_the_programs_count_replaces_the_inferred_one():
    with Script("run", 0) as job:
        for step in range(10):
            job.span("BATCH", step, step + 1, step)
            job.emit(step + 1, "METRICS", step, inferred=True, samples=1, tokens=64, loss=9)
            job.emit(step + 1, "METRICS", step, samples=5, loss=2)
        job.end(10)
    report = stepring.open_run("run").report()
    found = report["throughput"]
    assert (found["samples"], found["tokens"], found["inferred"]) == (50, 640, ["tokens"])
    assert report["readings"]["loss"]["max"] == 2


def test_an_unknown_device_has_no_mfu():
    write_ranks([{}], flops=1e12)
    found = throughput()
    assert (found["mfu"], found["flops_per_s"]) == (None, 2e12)
    assert "peak_flops" in found["notes"][0]


@pytest.mark.parametrize(
    ("model", "teraflops"),
    [
        *(("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA A100 80GB PCIe", 312), ("NVIDIA GB200", 2500)),
        *(("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA H100 NVL", 835)),
        *(("NVIDIA B200", 2250), ("NVIDIA L40S", 362), ("NVIDIA L4", 121), ("NVIDIA H200", 989)),
        *(("AMD Instinct MI300X", 1300), ("NVIDIA L40", None), ("NVIDIA RTX A1000", None)),
        *(("NVIDIA GH200 480GB", None), ("NVIDIA H200 NVL", None), ("GRID A100-4C", None)),
        *(("NVIDIA L40S-12Q", None), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None)),
    ],
)
def test_a_device_is_known_by_its_whole_name(model, teraflops):
    assert peak_flops_of(model) == (teraflops and teraflops * 1e12)


def write_restart(path, max_bytes=1 << 30, steps=30_000):
    values = {"tokens": 100, "loss": lambda step: 1 + 1 / (step + 1)}
    with Script(path, 0, max_bytes=max_bytes) as job:
        at = train(job, 5, range(steps), **values)
        job.emit(at, "METRICS", steps - 1, grad_norm=float("inf"))
        job.emit(at + 1, "PROCESS_LOST")
    with Script(path, at + 60, max_bytes=max_bytes) as job:
        job.end(train(job, at + 70, range(steps // 3, 2 * steps), **values))
    return stepring.open_run(path).report()


def test_redone_steps_count_once_and_folding_changes_nothing():
    whole, folded = write_restart("whole"), write_restart("folded", 1 << 19)
    assert folded["folded"]["events"] > 0
    assert (whole["throughput"]["tokens"], whole["throughput"]["tokens_per_s"]) == (
        6_000_000,
        pytest.approx(200),
    )
    assert (folded["throughput"], folded["readings"]) == (whole["throughput"], whole["readings"])

    report = follow("folded").report()
    rates, losses = report.throughput.series["tokens_per_s"], report.readings["loss"].series
    assert max(len(rates), len(losses)) <= 512
    assert [each.mean for each in rates] == pytest.approx([200] * len(rates))
    assert (losses[0].max, losses[-1].attempt, losses[-1].last_step) == (2, 2, 59_999)


def test_an_exported_run_comes_back_with_the_same_figures():
    before = write_restart("run", steps=30)
    run_stepring("export", "run", "--format", "jsonl", "-o", "lines")
    run_stepring("import", "lines", "-o", "back")
    after = json.loads(run_stepring("report", "back", "--json").stdout)
    assert before["readings"]["grad_norm"]["first_nonfinite_step"] == 29
    assert (after["throughput"], after["readings"]) == (before["throughput"], before["readings"])


@pytest.mark.parametrize(("visible", "mfu"), [("0", 0.5), ("0,1", None)])
def test_a_known_gpu_gives_the_peak_if_it_is_the_ranks_only_one(visible, mfu):
    write_ranks([{}], on("a", visible), flops=312e12 / 4)
    with Meter("run") as meter:
        for at, index in itertools.product(range(21), "01"):
            labels = {"platform": "nvidia", "gpu_index": index, "gpu_uuid": f"GPU-{index}"}
            labels["gpu_model_name"] = "NVIDIA A100-SXM4-80GB"
            meter.add(at, "gpu", labels, {"nvidia_temperature": 60})
    assert throughput()["mfu"] == mfu


def test_a_served_run_has_its_senders_figures_and_metrics():
    with stepring.start(run="job", peak_flops=1e15) as recorder:
        for step in range(12):
            with recorder.span("BATCH"):
                recorder.log(tokens=64, flops=1, loss=1.5 if step < 5 else float("nan"))
    with serve_process() as server:
        run_stepring(
            "export",
            recorder.path,
            "--otlp",
            server.http,
            "--protocol",
            "http/protobuf",
        )
        wait_until(lambda: scrape(server.http, "job").get("stepring_trained_tokens") == 768)
        assert scrape(server.http, "job").keys() > {
            "stepring_tokens_per_second",
            "stepring_mfu_ratio",
        }
    served, source = (stepring.open_run(at).report() for at in ("served/job", recorder.path))
    assert (served["throughput"], served["readings"]) == (source["throughput"], source["readings"])
    assert "diverged" in [each["type"] for each in served["findings"]]


def test_the_terminal_shows_the_figures_and_compares_them():
    for path, step_s in ("a", 0.5), ("b", 1):
        with Script(path, 0) as job:
            job.end(train(job, 1, range(20), step_s, tokens=1000, **{"[b]\x1b": lambda s: 9 - s}))
    shown = run_stepring("report", "a").stdout
    assert "2,000 tokens a second." in shown
    assert "[b]\\x1b: 9 at first, -10 at last." in shown
    assert re.search(r"Tokens a second +2,000 +1,000", run_stepring("compare", "a", "b").stdout)
