"""What a real rank measures of itself. It owes nothing to stepring."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Clock:
    slept_s: list[float]  # for the fault, in each step
    batch_ends: list[float] = field(default_factory=list)
    hung_at: float | None = None
    idle: list[tuple[float, float]] = field(default_factory=list)  # when it was not training

    def sleep(self, step: int, seconds: float) -> None:
        began = time.monotonic()
        with self.not_training():
            time.sleep(seconds)
        self.slept_s[step] += time.monotonic() - began

    @contextlib.contextmanager
    def not_training(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.idle.append((began, time.monotonic()))

    def save(self, scratch: Path, run: Path, rank: int) -> None:
        (scratch / f"{run.name}.{rank}").write_text(json.dumps(asdict(self)))


def load_clock(scratch: Path, run: Path, rank: int) -> Clock:
    return Clock(**json.loads((scratch / f"{run.name}.{rank}").read_text()))
