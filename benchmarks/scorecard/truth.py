"""What was really wrong with a run. It is stored beside the run, once that is complete."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

HEALTHY = "healthy"
TYPE_OF_CAUSE = {
    HEALTHY: None,
    "straggler": "straggler",
    "slow_host": "straggler",
    "rotating": "straggler",
    "stall": "stall",
    "hang": "hang",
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
    ranks: list[int] = field(default_factory=list)  # the culprits; none where it is the whole job
    host: str | None = None
    phase: str | None = None
    steps: list[int] = field(default_factory=list)  # the first and the last

    @property
    def type(self) -> str | None:
        return TYPE_OF_CAUSE[self.cause]

    @property
    def pattern(self) -> str | None:
        if self.type != "straggler":
            return None
        return "rotating" if self.cause == "rotating" else "fixed"

    def save(self, run: Path) -> None:
        _file_of(run).write_text(json.dumps(asdict(self)) + "\n")


def load_truth(run: Path) -> Truth:
    return Truth(**json.loads(_file_of(run).read_text()))


def is_made(run: Path) -> bool:
    return _file_of(run).exists()


def _file_of(run: Path) -> Path:
    return run.with_name(f"{run.name}.json")
