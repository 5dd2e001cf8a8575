"""What a real rank measures of itself. It owes nothing to stepring."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Clock:
    slept_s: list[float]  # for the fault, in each step
    batch_ends: list[float] = field(default_factory=list)
    hung_at: float | None = None

    def sleep(self, step: int, seconds: float) -> None:
        began = time.monotonic()
        time.sleep(seconds)
        self.slept_s[step] += time.monotonic() - began

    def save(self, scratch: Path, run: Path, rank: int) -> None:
        (scratch / f"{run.name}.{rank}").write_text(json.dumps(asdict(self)))


def load_clock(scratch: Path, run: Path, rank: int) -> Clock:
    return Clock(**json.loads((scratch / f"{run.name}.{rank}").read_text()))
