"""What was really wrong with a run. It is stored beside the run, once that is complete."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

FIFTH, TWENTIETH = 0.2, 0.05  # delays, in steps
HEALTHY = "healthy"
TYPE_OF_CAUSE = {
    HEALTHY: None,
    "fast_minority": None,
    "uneven_stages": None,  # by too little to matter
    "straggler": "straggler",
    "slow_host": "straggler",
    "slow_majority": "straggler",
    "rotating": "straggler",
    "stall": "stall",
    "hang": "hang",
    "mismatch": "hang",
    "stage_imbalance": "stage_imbalance",
    "work_imbalance": "work_imbalance",
    "slow_link": "slow_link",
    "input_bound": "input_bound",
    "checkpoint_pressure": "checkpoint_pressure",
    "checkpoint_skew": "checkpoint_skew",
    "slowdown": "slowdown",
}


@dataclass(frozen=True)
class Truth:
    cause: str
    seed: int
    job: str  # in words
    # In healthy steps. For checkpoints it is the average a step, and for a slowdown the last.
    delay: float = 0.0
    loss_s: float = 0.0
    net_s: float = 0.0  # its completed steps' time, warm, with no fault, checkpoint or validation
    ranks: list[int] = field(default_factory=list)  # the culprits; none where it is the whole job
    host: str | None = None
    phase: str | None = None  # None where it is in no one phase
    steps: list[int] = field(default_factory=list)  # the first and the last
    # A type that leaves the very same record, and the loss if the fault is taken for that.
    other_type: str | None = None
    other_loss_s: float = 0.0
    collectives: bool = True  # whether they were recorded
    saves: bool = False  # the job has checkpoints, which cost time whatever else is wrong

    @property
    def type(self) -> str | None:
        return TYPE_OF_CAUSE[self.cause]

    @property
    def healthy(self) -> bool:
        return self.type is None

    @property
    def pattern(self) -> str | None:
        if self.cause in ("rotating", "mismatch"):
            return self.cause
        return "fixed" if self.type == "straggler" else None

    def save(self, run: Path) -> None:
        _file_of(run).write_text(json.dumps(asdict(self)) + "\n")


def load_truth(run: Path) -> Truth:
    return Truth(**json.loads(_file_of(run).read_text()))


def is_made(run: Path) -> bool:
    return _file_of(run).exists()


def make_missing(
    directory: Path, makers: dict[str, Callable[[Path], Truth]], only: str
) -> list[Path]:
    """The runs whose names contain `only`, each made by its maker unless it is there already."""
    runs = [directory / name for name in makers if only in name]
    for run in runs:
        if not is_made(run):
            shutil.rmtree(run, ignore_errors=True)
            run.mkdir(parents=True)
            makers[run.name](run).save(run)
    return runs


def _file_of(run: Path) -> Path:
    return run.with_name(f"{run.name}.json")
