"""Real two-rank Lightning jobs, and how their ranks find one run."""

import os
from collections import defaultdict
from pathlib import Path

import pytest

import stepring
from stepring.recording._attachment import Attachment
from support.collector import Collector
from support.journal import events
from support.processes import run_script, warnings_in
from support.servers import rotel

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}


def runs():
    return sorted(str(path) for path in Path("stepring-runs").absolute().iterdir())


def batches(path):
    table = stepring.open_run(path).spans()
    done = (table["name"] == "BATCH") & (table["status"] == "ok")
    return sorted(zip(table["rank"][done].tolist(), table["step"][done].tolist(), strict=True))


def both_ranks(steps):
    return [(rank, step) for rank in (0, 1) for step in range(steps)]


def test_ddp_reaches_a_collector_through_rotel_with_one_trace_a_step():
    script = """
        from stepring.adapters.lightning import StepringCallback
        from support.lightning_job import Model, loader, pl, trainer

        callback = StepringCallback(shutdown_timeout=30)
        options = dict(strategy="ddp", devices=2, accumulate_grad_batches=2)
        trainer(callback, pl.callbacks.ModelCheckpoint(), **options).fit(
            Model(), loader(8), loader(2)
        )
        trainer(StepringCallback(exporters=[]), **options).fit(Model(), loader(4))
    """
    with Collector() as collector, rotel(collector) as endpoint:
        settings = {"STEPRING_ENDPOINT": endpoint, "STEPRING_PROTOCOL": "grpc"}
        result = run_script(script, env=ENVIRONMENT | settings)
        first, second = runs()
        recorded = [event["event"] for event in events(first)]
        starts = sum(name.endswith("_START") for name in recorded) - 2
        collector.wait_for(
            lambda: (len(collector.logs), len(collector.spans)) == (len(recorded), starts)
        )
    assert warnings_in(result.stderr) == []
    assert (batches(first), batches(second)) == (both_ranks(4), both_ranks(2))
    assert {each["stepring.run"] for each in collector.resources} == {Path(first).name}

    spans = {span.span_id: span for span in collector.spans}
    marks = defaultdict(list)
    for log in collector.logs:
        if log.name.endswith(("_START", "_END")) and not log.name.startswith("PROCESS_"):
            assert log.trace_id == spans[log.span_id].trace_id
            marks[log.span_id].append(log.name.replace("_SYNC", ""))
    assert {key: sorted(names) for key, names in marks.items()} == {
        key: [f"{span.name}_END", f"{span.name}_START"] for key, span in spans.items()
    }

    traces, members = defaultdict(set), defaultdict(set)
    for span in spans.values():
        if span.name in ("FORWARD", "BACKWARD", "OPTIMIZER"):
            parent = spans[span.parent_span_id]
            assert (parent.name, parent.resource) == ("BATCH", span.resource)
            assert parent.start_time_unix_nano <= span.start_time_unix_nano
            assert span.end_time_unix_nano <= parent.end_time_unix_nano
        elif span.name in ("DATA", "BATCH"):
            assert [spans[link.span_id].name for link in span.links] == ["EPOCH"]
        else:
            continue
        step = span.attributes["stepring.step"]
        assert span.attributes["global_step"] == step // 2
        traces[step].add(span.trace_id)
        members[span.trace_id].add((span.resource["stepring.rank"], step))
    assert [len(traces[step]) for step in range(4)] == [1] * 4
    assert sorted(map(sorted, members.values())) == [[(0, step), (1, step)] for step in range(4)]
    saved = [log for log in collector.logs if log.name == "CHECKPOINT_SAVED"]
    assert [log.resource["stepring.rank"] for log in saved] == [0]


def test_each_spawned_fit_is_one_run_and_the_launcher_is_no_rank():
    script = """
        import sys
        from stepring.adapters.lightning import StepringCallback
        from support.lightning_job import Model, loader, trainer

        if __name__ == "__main__":
            callback = StepringCallback()
            trainer(callback, strategy="ddp_spawn", devices=2).fit(Model(), loader(6))
            print(callback.path)
            try:
                trainer(callback, strategy="ddp_fork", devices=2).fit(Model((1, 2)), loader(6))
            except Exception:
                print(callback.path)
            print("lightning" in sys.modules)
    """
    result = run_script(script, env=ENVIRONMENT | {"TEST_LIGHTNING_PACKAGE": "pytorch_lightning"})
    good, bad, imported_both = result.stdout.split()
    assert (runs(), imported_both) == ([good, bad], "False")
    for path in (good, bad):
        begun = [event["rank"] for event in events(path) if event["event"] == "PROCESS_START"]
        assert sorted(begun) == [0, 1]
    assert batches(good) == both_ranks(3)
    assert [stepring.open_run(path).report()["state"] for path in runs()] == ["finished", "failed"]
    failed = [
        (event["event"], event["step"])
        for event in events(bad)
        if event["rank"] == 1 and event.get("status") == "failed" and event["step"] is not None
    ]
    assert failed == [("FORWARD_END", 2), ("BATCH_END", 2)]


@pytest.mark.parametrize(("local_rank", "joins"), [("1", True), ("0", False)])
def test_only_a_child_started_as_a_rank_takes_the_token(local_rank, joins):
    script = """
        import os
        from stepring.recording._attachment import Attachment

        rank = int(os.environ["LOCAL_RANK"])
        print(Attachment({}).open(rank=rank, ranks=2, started_ranks=rank == 0).path)
    """
    attachment = Attachment({})
    theirs = run_script(script, env={"LOCAL_RANK": local_rank}).stdout.strip()
    attachment.open(rank=0, ranks=2, started_ranks=True)
    attachment.close()
    assert (attachment.path == theirs) is joins


def test_ranks_with_no_token_in_common_are_asked_for_a_name(capsys):
    os.environ["WORLD_SIZE"] = "4"
    attachment = Attachment({})
    attachment.open(rank=0, ranks=4, nodes=2, started_ranks=True)
    attachment.close()
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "STEPRING_RUN" in warning
