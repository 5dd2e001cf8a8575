"""Under a real launcher, the rank that failed first is the fault and its peer a victim."""

import pytest

import stepring
from support.journal import own_events
from support.processes import helpers, run_command, torchrun, wait_until, write_script

JOB = """
    import os, signal, sys
    import stepring, torch, torch.distributed as dist
    from torch.utils.data import DataLoader

    how, workers = sys.argv[1], int(sys.argv[2])
    first_life = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    recorder = stepring.start()
    store = dist.FileStore("store" + os.environ["TORCHELASTIC_RESTART_COUNT"], 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)

    class Rows:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            recorder.emit("ROW")
            return torch.ones(1)

    recorder.step = 0 if first_life else 5
    torch.multiprocessing.set_start_method("fork")
    loader = DataLoader(Rows(), num_workers=workers)
    for batch in recorder.iterate(loader):
        step = recorder.step
        with recorder.span("BATCH"):
            with recorder.span("FORWARD"):
                if first_life and dist.get_rank() == 1 and step == 7:
                    recorder.emit("LAST_WORDS")
                    if how == "killed":
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise ValueError("bad batch")
            with recorder.span("BACKWARD"):
                dist.all_reduce(batch)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("how", "workers", "restarts"),
    [
        ("killed", 2, 1),
        ("exception", 0, 0),
        pytest.param("killed", 0, 0, marks=pytest.mark.stress),
        pytest.param("exception", 2, 1, marks=pytest.mark.stress),
    ],
)
def test_rank_1_failing_in_step_7_is_the_one_fault(how, workers, restarts, tmp_path):
    command = torchrun(write_script(JOB), how, workers, restarts=restarts)
    run_command(command, code=0 if restarts else 1)
    wait_until(lambda: not helpers(tmp_path))

    run = stepring.open_run()
    report = run.report()
    assert (report["ranks"], report["attempts"], report["uses"]) == ([0, 1], 1 + restarts, 1)
    assert report["state"] == ("finished" if restarts else "failed")
    assert report["complete"]
    (fault,) = report["faults"]
    assert (fault["kind"], fault["rank"], fault["step"], fault["victims"]) == (how, 1, 7, [0])
    assert fault["open_spans"] == ["BATCH", "FORWARD"]
    if how == "exception":
        assert fault["exception"]["message"] == "bad batch"
    assert [e["rank"] for e in own_events(run.path) if e["event"] == "LAST_WORDS"] == [1]
