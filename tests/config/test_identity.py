import os
from pathlib import Path

import pytest

import stepring
from stepring.config._identity import launcher_rank, shared_run_name
from support.processes import (
    helpers,
    json_lines,
    run_script,
    run_stepring,
    start_script,
    wait_until,
    warnings_in,
)


def runs():
    return [stepring.open_run(path).report() for path in sorted(Path("stepring-runs").iterdir())]


@pytest.mark.parametrize(
    ("environ", "rank"),
    [
        ({}, None),
        ({"RANK": "3", "SLURM_PROCID": "1"}, 3),
        ({"SLURM_PROCID": "2"}, 2),
        ({"OMPI_COMM_WORLD_RANK": "5"}, 5),
        ({"OMPI_COMM_WORLD_RANK": "5", "SLURM_PROCID": "0"}, 5),
        ({"RANK": "-1", "PMI_RANK": "4"}, 4),
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "SLURM_PROCID": "0"}, 1),
    ],
)
def test_the_rank_comes_from_the_launcher(environ, rank):
    assert launcher_rank(environ) == rank


def test_the_run_is_named_by_the_first_source_that_has_a_name():
    sources = [
        ("SLURM_JOB_ID", "77", "slurm-77"),
        ("PBS_JOBID", "12.head", "pbs-12.head"),
        ("LSB_JOBID", "9", "lsf-9"),
        ("TRAINING_JOB_NAME", "tuning-3", "tuning-3"),
        ("JOB_NAME", "llama", "llama"),
        ("TORCHELASTIC_RUN_ID", "abc", "abc"),
        ("PET_MASTER_ADDR", "bert-node-0-0.bert", "bert"),
        ("PMIX_NAMESPACE", "prterun-a-41@1", "mpi-prterun-a-41@1"),
    ]
    environ = {variable: value for variable, value, _ in sources}
    for variable, _, name in sources:
        assert shared_run_name(environ, "token") == name
        del environ[variable]
    assert shared_run_name({}, "token") == "token"


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({"LSB_JOBID": "9", "LSB_JOBINDEX": "0"}, "lsf-9"),
        ({"LSB_JOBID": "9", "LSB_JOBINDEX": "2"}, "lsf-9.2"),
        ({"SGE_ROOT": "/sge", "JOB_ID": "4", "JOB_NAME": "train.sh"}, "sge-4"),
        ({"JOB_ID": "4"}, "token"),
        ({"JENKINS_URL": "http://ci", "JOB_NAME": "nightly"}, "token"),
        ({"PET_MASTER_ADDR": "localhost"}, "token"),
    ],
)
def test_unrelated_jobs_do_not_share_a_name(environ, name):
    assert shared_run_name(environ, "token") == name


def test_a_schedulers_name_cannot_leave_the_directory_or_collide():
    names = {shared_run_name({"JOB_NAME": name}) for name in ("../a", ".._a", "..", "a/b", "a_b")}
    assert len(names) == 5
    assert not any("/" in name or name.startswith(".") for name in names)


def test_the_ranks_of_one_torchrun_agent_share_a_run_and_two_agents_do_not():
    agent = """
        import os, subprocess, sys
        for rank in "01":
            environ = dict(RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            environ["TORCHELASTIC_RUN_ID"] = "none"
            command = f"{sys.executable} -c 'import stepring; stepring.start()'; true"
            subprocess.run(command, shell=True, env={**os.environ, **environ}, check=True)
        """
    run_script(agent)
    run_script(agent)
    assert [(report["ranks"], report["attempts"]) for report in runs()] == [([0, 1], 1)] * 2


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("launcher_records", [False, True])
def test_multiprocessing_ranks_share_a_run_and_their_launcher_is_no_rank(method, launcher_records):
    run_script(
        f"""
        import multiprocessing, stepring

        def train(rank):
            with stepring.start(rank=rank).span("BATCH"):
                pass

        if __name__ == "__main__":
            if {launcher_records}:
                stepring.start()
            context = multiprocessing.get_context({method!r})
            ranks = [context.Process(target=train, args=(rank,)) for rank in (0, 1)]
            [rank.start() for rank in ranks]
            [rank.join() for rank in ranks]
        """
    )
    (report,) = runs()
    assert (report["ranks"], report["attempts"], report["uses"]) == ([0, 1], 1, 1)
    assert report["state"] == "finished"


@pytest.mark.parametrize("variable", ["SLURM_STEP_ID", "SLURM_JOB_ID"])
def test_task_zero_of_a_step_or_job_that_a_recording_process_starts_is_a_rank(variable):
    run_script(
        f"""
        import os, subprocess, sys, stepring
        with stepring.start():
            task = "import stepring; stepring.start().emit('TASK')"
            subprocess.run([sys.executable, "-c", task], env=os.environ | {{{variable!r}: "8"}})
        """,
        env={"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"},
    )
    lines = json_lines(run_stepring("export", "--format=jsonl", "--output=-").stdout)
    assert [line["state"]["child"] for line in lines if "resource" in line] == [False, False]


def test_several_nodes_with_nothing_to_share_get_one_warning():
    environ = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"}
    (warning,) = warnings_in(run_script("import stepring; stepring.start()", env=environ).stderr)
    assert "STEPRING_RUN" in warning


def test_one_helper_serves_all_ranks_and_leaves_after_the_last(tmp_path, shm_dir):
    rank = "import stepring; stepring.start(run='job'); print(flush=True); input()"
    ranks = [start_script(rank, env={"RANK": str(n)}) for n in range(4)]
    for process in ranks:
        process.stdout.readline()
    wait_until(lambda: len(helpers(tmp_path)) == 1)
    (helper,) = helpers(tmp_path)
    assert helper.ppid() not in [process.pid for process in ranks]
    assert {os.readlink(f"/proc/{helper.pid}/fd/{n}") for n in range(3)} == {"/dev/null"}
    assert sorted(path.suffix for path in shm_dir.iterdir()) == [".hub", *[".ring"] * 4]
    assert {path.stat().st_mode & 0o777 for path in shm_dir.iterdir()} == {0o600}
    for process in ranks:
        assert helpers(tmp_path) == [helper]
        process.communicate("\n")
    wait_until(lambda: not helpers(tmp_path))
    assert runs()[0]["ranks"] == [0, 1, 2, 3]


@pytest.mark.parametrize("sabotage", ["sys.frozen = True", "sys.executable = '/no/such/python'"])
def test_the_flusher_runs_inline_when_no_helper_can_start(sabotage):
    result = run_script(f"import sys, stepring; {sabotage}; stepring.start().emit('E')")
    (warning,) = warnings_in(result.stderr)
    assert "inline" in warning
    assert runs()[0]["events"]["recorded"] == 3
