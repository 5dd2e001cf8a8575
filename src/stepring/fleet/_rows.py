"""What `stepring runs` shows. docs/fleet.md says what each field means.

These are tuples since thousands are made at each call, and the cache keeps them as JSON arrays.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DAMAGED = "damaged"  # the state of a run of which nothing can be read


class RunRow(NamedTuple):
    """One use of a run's name."""

    run: str
    path: str  # from the folder
    state: str
    use: int = 1
    uses: int = 1
    start_ns: int | None = None
    wall_s: float | None = None
    goodput: float | None = None
    net_goodput: float | None = None
    loss_s: Mapping[str, float] = {}
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    ranks: int = 0
    hosts: Sequence[str] = ()
    attempts: int = 0
    faults: int = 0
    complete: bool = False
    damage: str | None = None


class Part(NamedTuple):
    """One host's part in one job."""

    host: str
    role: str  # "alone", "lead" or "other"
    used_s: float
    faults: int
    fault_s: float
    exceptions: int
    straggled: bool
    straggler_s: float


class Job(NamedTuple):
    row: RunRow
    parts: Sequence[Part] = ()


class HostRow(NamedTuple):
    host: str
    suspect: bool
    runs: int
    used_s: float
    faults: int
    fault_runs: int
    expected_fault_runs: float | None
    fault_s: float
    straggler_runs: int
    expected_straggler_runs: float | None
    straggler_s: float
    exceptions: int
    evidence: Sequence[str]  # the paths of the latest runs that count against it


class Fleet(NamedTuple):
    directory: str
    runs: Sequence[RunRow]  # oldest first
    hosts: Sequence[HostRow]  # worst first

    @property
    def net_goodput(self) -> float | None:
        """Of all the ranks' time."""
        known = [
            (run.wall_s * run.ranks, run.net_goodput)
            for run in self.runs
            if run.wall_s and run.net_goodput is not None
        ]
        total = sum(weight for weight, _ in known)
        return sum(weight * share for weight, share in known) / total if total else None

    def to_json(self) -> dict[str, object]:
        return {
            "schema": "stepring.runs/1",
            "directory": self.directory,
            "net_goodput": self.net_goodput,
            "runs": [each._asdict() for each in self.runs],
            "hosts": [each._asdict() for each in self.hosts],
        }
