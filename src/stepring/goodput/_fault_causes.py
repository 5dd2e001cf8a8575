"""Why a rank failed, where its exception or the samples around its end show it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from stepring._words import counted
from stepring.model import SECOND
from stepring.model.report import Fault
from stepring.run import Attempt, Ending, Samples

_Verdict = tuple[str, str]  # a cause and its advice

_DEVICE_MEMORY = re.compile(
    r"^torch\.(cuda\.)?OutOfMemoryError|(CUDA|HIP)( error:)? out of memory"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor",
    re.MULTILINE,
)
_HOST_MEMORY = re.compile(
    r"^([\w.]+\._?Array)?MemoryError\b|DefaultCPUAllocator: can't allocate memory", re.MULTILINE
)
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded")
_SHARED_MEMORY = re.compile(r"</torch_|/dev/shm|shared memory")
_FAILED_SAVE = re.compile(r"PytorchStreamWriter failed|inline_container\.cc.*unexpected pos")
_KILLED_WORKER = "is killed by signal: Killed"
_BUS_ERROR = "is killed by signal: Bus error"
_HANDLING = "\nDuring handling of the above exception, another exception occurred:\n"

_EXPLAINED = ("exception", "killed", "unknown")
_GONE_GB = 0.002
_PAIRED_S = 10  # samples further apart cannot tie a kill to one death
_DISKS = {
    "checkpoint": "The checkpoints' disk",
    "cwd": "The working directory's disk",
    "run": "The run directory's disk",
    "shm": "/dev/shm",
}
# Of NVIDIA's codes, those that end a program. Others are notices, or follow from any kill.
_XIDS_OF_HARDWARE = (48, 64, 74, 79, 94, 95, 119, 120, 140)
_XIDS_OF_PROGRAMS = (13, 31, 43)


def explain_faults(
    faults: Iterable[Fault], attempts: Sequence[Attempt], samples: Samples
) -> Iterator[Fault]:
    for fault in faults:
        ending = attempts[fault.attempt - 1].endings[0]
        verdict = None
        if fault.cause is None and ending.process.rank == fault.rank and ending.how in _EXPLAINED:
            end = _End(ending, samples)
            verdict = _memory(end) or _disk(end) or _device(end)
        yield fault if verdict is None else replace(fault, cause=verdict[0], advice=verdict[1])


class _End:
    def __init__(self, ending: Ending, samples: Samples) -> None:
        self.killed = ending.how == "killed"
        self.age_s = (ending.time_ns - ending.process.first_ns) / SECOND
        self.words = ""  # of its exception and those that it was raised from, with no source line
        if raised := ending.exception:
            self.words = f"{raised.type}: {raised.message}"
            trace = str(raised.stacktrace or "")
            if not _FAILED_SAVE.search(self.words):  # which hides the error that it was handling
                trace = trace.rpartition(_HANDLING)[2]
            self.words += "".join(f"\n{line}" for line in trace.splitlines() if line[:1].strip())
        self._ending = ending
        self._samples = samples

    def _edges(self, *seconds: float) -> list[int]:
        return [self._ending.time_ns + round(each * SECOND) for each in seconds]

    def extremes(self, name: str, from_s: float, to_s: float) -> tuple[float, float] | None:
        """The least and most of a gauge, or of a counter's rise a second, around the end."""
        found = self._samples.of_rank(self._ending.process, self._edges(from_s, to_s), [name])
        pairs = ((each.least, each.most) for each in found.get(name, ()))
        return next((pair for pair in pairs if pair[0] <= pair[1]), None)

    def readings(self, from_s: float, to_s: float) -> dict[str, float]:
        return self._samples.during(self._ending.process, *self._edges(from_s, to_s))


def _memory(end: _End) -> _Verdict | None:
    if _DEVICE_MEMORY.search(end.words):
        return "out_of_memory", (
            "The device ran out of memory. Use smaller batches or activation checkpointing. If"
            " earlier steps fitted, look for a longer input, or tensors kept from step to step."
        )
    if _HOST_MEMORY.search(end.words):
        what = "An allocation of host memory failed."
    elif end.killed or _KILLED_WORKER in end.words:
        # A loader notices a worker's death only when it next waits for a batch.
        kills = end.extremes("rank_oom_kills", -0.5 if end.killed else -6, 0.25)
        if kills is None or kills[1] < 1 / _PAIRED_S:
            return None
        what = f"The kernel killed {'the rank' if end.killed else 'a loader worker'} for memory."
    else:
        return None
    if used := end.extremes("rank_memory_used", -_PAIRED_S, 0):
        what += f" The rank and its children were seen to hold {_size(used[1])}"
        limit = end.extremes("rank_memory_limit", -_PAIRED_S, 0)
        what += f", and the limit was {_size(limit[0])}." if limit else "."
    return "out_of_memory", (
        f"{what} Ask for more memory, use fewer loader workers, or free what grows at each step."
    )


def _disk(end: _End) -> _Verdict | None:
    certain = _NO_SPACE.search(end.words)
    shared = _BUS_ERROR in end.words or bool(certain and _SHARED_MEMORY.search(end.words))
    if not (certain or shared or _FAILED_SAVE.search(end.words)):
        return None
    free = {
        role: found[0]
        for role in (["shm"] if shared else ["checkpoint", "cwd", "run"])
        if (found := end.extremes(f"rank_disk_free_{role}", -_PAIRED_S - 1, 1))
    }
    suspects = ["checkpoint"] if "checkpoint" in free and not certain else free
    if full := next((role for role in suspects if free[role] <= _GONE_GB), None):
        what = f"{_DISKS[full]} had {_size(free[full])} left."
    elif certain:
        what = "A disk quota was used up." if "quota" in certain[0] else "A disk was full."
    else:
        return None
    if shared:
        return "disk_full", (
            f"{what} Loader workers pass batches through /dev/shm: enlarge it (Docker's"
            " --shm-size), or use fewer workers."
        )
    return "disk_full", f"{what} Free some space, keep fewer checkpoints, or write elsewhere."


def _device(end: _End) -> _Verdict | None:
    from_s = -min(30, max(end.age_s - 3, 0))
    now = end.readings(from_s, 2)
    if errors := round(now.get("amd_ecc_uncorrectable", 0)):
        return "ecc", (
            f"Its GPU had {counted(errors, 'uncorrectable memory error')}. Replace the GPU."
        )
    code = round(now.get("nvidia_xid_errors", 0))
    if code not in _XIDS_OF_HARDWARE + _XIDS_OF_PROGRAMS:
        return None
    # The reading is the last code ever, which may be an earlier job's.
    if end.readings(from_s - 10, from_s).get("nvidia_xid_errors", code) == code:
        return None
    remedy = "Reset the GPU, and take the host out of use if it comes again."
    if code in _XIDS_OF_PROGRAMS:
        remedy = "That is usually a kernel's bad access: run again with CUDA_LAUNCH_BLOCKING=1."
    return "xid", f"Its GPU reported XID {code}. {remedy}"


def _size(gb: float) -> str:
    return f"{gb:,.1f} GB" if gb >= 1 else f"{gb * 1000:.0f} MB"
