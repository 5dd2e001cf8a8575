"""Which run a process belongs to and which rank it is, found without any communication."""

import json
import os
import re
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from stepring._ids import digest, process_fingerprint, read_proc, stat_field
from stepring._warn import warn_once
from stepring.config._options import CODE, Options
from stepring.config._parsers import parse_rank

# Set while a recorder is open, so that the processes it starts know whose they are.
PARENT_VARIABLE = "_STEPRING_PARENT"

# Open MPI's before Slurm's: in a Slurm job, all of mpirun's ranks on a node are within one task.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "PMIX_RANK", "PMI_RANK")
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE")
# A process that runs srun or sbatch may have the same SLURM_PROCID as the task that this starts.
_MARKS = ("STEPRING_RANK", "RANK", "LOCAL_RANK", *_RANK_VARIABLES, "SLURM_JOB_ID", "SLURM_STEP_ID")


class Identity(NamedTuple):
    run: str
    path: str
    rank: int
    child: bool  # a loader worker or the like, and not a rank
    parent: str | None  # the recording process that started this one, or became it by exec


class Parent(NamedTuple):
    """What a recording process tells the processes that it starts."""

    run: str
    dir: str
    path: str
    rank: int
    process: str
    marks: list[str | None]
    os_process: str | None = None
    options: Mapping[str, object] = {}  # those that it was given in code
    resource: Mapping[str, str] = {}


def read_parent(environ: Mapping[str, str]) -> Parent | None:
    try:
        told = dict(json.loads(environ.get(PARENT_VARIABLE, "")))
        return Parent(**{name: told[name] for name in Parent._fields if name in told})
    except (ValueError, TypeError):
        return None


def identify(
    options: Options,
    sources: Mapping[str, str],
    parent: Parent | None,
    rank: int | None,
    token: str | None,
) -> Identity:
    """`rank` and `token` are a framework's: its rank, and a run name that its ranks agree on."""
    environ = os.environ
    if parent is not None and (
        options.run not in (None, parent.run)
        or (sources["dir"] == CODE and options.dir != parent.dir)
    ):
        parent = None

    told = options.rank if sources["rank"] == CODE else rank
    if parent is not None and told is None and rank_marks(environ) == parent.marks:
        child = parent.os_process != process_fingerprint(os.getpid())  # or it has exec'd
        return Identity(parent.run, parent.path, parent.rank, child, parent.process)

    known = (options.rank, rank, distributed_rank(), launcher_rank(environ), 0)
    own_rank = next(each for each in known if each is not None)
    if parent is not None:
        return Identity(parent.run, parent.path, own_rank, False, parent.process)
    run = options.run or shared_run_name(environ, token) or lone_run_name(environ)
    return Identity(run, os.path.join(options.dir, run), own_rank, False, None)


def rank_marks(environ: Mapping[str, str]) -> list[str | None]:
    """What a launcher sets for each rank. A process that merely inherited them is no new rank."""
    return [environ.get(name) for name in _MARKS]


def launcher_rank(environ: Mapping[str, str]) -> int | None:
    # Lightning's own launcher sets only LOCAL_RANK, even inside a one-task Slurm job.
    one_node = environ.get("NODE_RANK") == "0"
    for name in ("RANK", *(["LOCAL_RANK"] if one_node else []), *_RANK_VARIABLES):
        try:
            return parse_rank(environ.get(name))
        except ValueError:
            continue
    return None


def distributed_rank() -> int | None:
    """The rank in PyTorch's process group, if the program has set one up."""
    return _ask_process_group("get_rank")


def distributed_size() -> int | None:
    return _ask_process_group("get_world_size")


def _ask_process_group(function: str) -> int | None:
    try:
        distributed = sys.modules["torch.distributed"]
        return int(getattr(distributed, function)()) if distributed.is_initialized() else None
    except Exception:  # not imported, half imported, or built without it
        return None


def shared_run_name(environ: Mapping[str, str], token: str | None = None) -> str | None:
    """A name that all ranks and restarts of this job arrive at, if there is one."""
    if name := _scheduled_name(environ) or _launched_name(environ):
        return safe_run_name(name)
    if token is not None:
        return token
    launcher = multiprocessing_parent()
    return None if launcher is None else f"{_program()}-{process_fingerprint(launcher)}"


def _scheduled_name(environ: Mapping[str, str]) -> str:
    def value(name: str) -> str:
        return environ.get(name, "").strip()

    def with_task(job: str, task: str) -> str:  # outside an array, it is 0 or "undefined"
        return f"{job}.{task}" if job and task.isdigit() and task != "0" else job

    jobs = {
        "slurm-": value("SLURM_JOB_ID"),
        "pbs-": value("PBS_JOBID"),
        "lsf-": with_task(value("LSB_JOBID"), value("LSB_JOBINDEX")),
        "sge-": value("SGE_ROOT") and with_task(value("JOB_ID"), value("SGE_TASK_ID")),
        # Jenkins gives every build of a project the same JOB_NAME.
        "": value("TRAINING_JOB_NAME") or ("" if value("JENKINS_URL") else value("JOB_NAME")),
    }
    return next((prefix + job for prefix, job in jobs.items() if job), "")


def _launched_name(environ: Mapping[str, str]) -> str:
    run_id = environ.get("TORCHELASTIC_RUN_ID", "").strip()
    if run_id not in ("", "none"):
        return run_id
    # Kubeflow Trainer's. Any other address could be that of unrelated jobs too.
    if job := re.fullmatch(r"(.+)-node-0-0\.\1", environ.get("PET_MASTER_ADDR", "")):
        return job[1]
    if run_id and environ.get("WORLD_SIZE") == environ.get("LOCAL_WORLD_SIZE"):
        return f"torchrun-{process_fingerprint(_torchrun_agent())}"
    launch = environ.get("PMIX_NAMESPACE", "").strip()
    return launch and f"mpi-{launch}"


def safe_run_name(text: str) -> str:
    """`text` as a directory's name. Texts that differ give names that differ."""
    name = re.sub(r"[^\w.@=+-]|^\.", "_", text, flags=re.ASCII)[:150]
    return name if name == text else f"{name}-{digest(text)[:8]}"


def new_run_name(stem: str | None = None) -> str:
    return f"{stem or _program()}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def lone_run_name(environ: Mapping[str, str], stem: str | None = None, nodes: str = "1") -> str:
    """A new name, with a warning if the job has other parts, which will not arrive at it."""
    sizes = (nodes, *(environ.get(name, "1") for name in SIZE_VARIABLES))
    if any(size.strip() not in ("", "0", "1", "1:1") for size in sizes):
        warn_once(
            "run name",
            "this job has several ranks but nothing that they share to name it by, so it is"
            " recorded as several runs. Set STEPRING_RUN to the same name on every node.",
        )
    return new_run_name(stem)


def _program() -> str:
    stem = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    return stem if re.fullmatch(r"[A-Za-z0-9][\w-]{0,60}", stem, flags=re.ASCII) else "run"


def multiprocessing_parent() -> int | None:
    module = sys.modules.get("multiprocessing.process")
    if module is None:
        return None
    if (parent := module.parent_process()) is not None:
        return int(parent.pid)
    # A spawned child imports the main module before it knows its parent.
    return os.getppid() if getattr(module.current_process(), "_inheriting", False) else None


def _torchrun_agent() -> int:
    """The nearest ancestor that torchrun did not start: a rank may be wrapped in a shell."""
    pid = os.getppid()
    while pid > 1 and "TORCHELASTIC_RUN_ID=" in read_proc(f"/proc/{pid}/environ"):
        pid = int(stat_field(pid, 4) or 0)
    return pid
