"""The real runs, of two ranks and of four, and where each sleeps to cause its fault."""

import random
from dataclasses import dataclass

from benchmarks.scorecard.truth import FIFTH, HEALTHY, TWENTIETH

STEPS = 100
STEP_S = 0.03  # what a healthy step takes, roughly; the truth has what it really took
CHECKPOINT_EVERY = 10


@dataclass(frozen=True)
class Plan:
    cause: str
    phase: str | None = None
    rank: int | None = None  # None for both
    delay: float = 0.0  # in steps
    first: int = 0
    last: int = STEPS - 1
    buffers: bool = False  # DDP broadcasts them at the start of FORWARD
    accumulation: int = 1
    epochs: bool = False  # four, each ending with a validation
    long_checkpoint: tuple[int, ...] = ()  # these ranks take 30 steps' time over one

    def sleep_s(self, phase: str, step: int, rank: int) -> float:
        if phase != self.phase or not self.first <= step <= self.last:
            return 0.0
        culprit = step % 2 if self.cause == "rotating" else self.rank
        if culprit not in (None, rank):
            return 0.0
        steps = self.delay
        if self.cause == "slowdown":
            steps *= (step - self.first) / (self.last - self.first)
        return steps * STEP_S * (CHECKPOINT_EVERY if phase == "CHECKPOINT" else 1)

    def features(self) -> list[str]:
        features = {
            "buffers": self.buffers,
            f"accumulation {self.accumulation}": self.accumulation > 1,
            "epochs with validation": self.epochs,
            f"a long checkpoint on ranks {list(self.long_checkpoint)}": self.long_checkpoint,
        }
        return [words for words, present in features.items() if present]


PLANS = (
    Plan(HEALTHY),
    Plan(HEALTHY),
    Plan(HEALTHY),
    Plan(HEALTHY, buffers=True),
    Plan(HEALTHY, buffers=True, epochs=True),
    Plan(HEALTHY, accumulation=2),
    Plan(HEALTHY, accumulation=4, buffers=True),
    Plan(HEALTHY, epochs=True),
    Plan(HEALTHY, long_checkpoint=(0,)),
    Plan(HEALTHY, long_checkpoint=(0, 1)),
    Plan(HEALTHY, long_checkpoint=(0,), epochs=True, buffers=True),
    Plan("straggler", "DATA", 1, 1.0),
    Plan("straggler", "DATA", 0, 0.24),
    Plan("straggler", "DATA", 1, 0.5, buffers=True),
    Plan("straggler", "DATA", 0, 0.6, first=50, epochs=True),
    Plan("straggler", "FORWARD", 1, 0.24),
    Plan("straggler", "FORWARD", 0, 2.0, long_checkpoint=(0,)),
    Plan("straggler", "FORWARD", 1, 0.7, last=45),
    Plan("straggler", "FORWARD", 0, 0.4, accumulation=4),
    Plan("straggler", "OPTIMIZER", 1, 0.3),
    Plan("straggler", "OPTIMIZER", 0, 1.0, buffers=True),
    Plan("straggler", "OPTIMIZER", 1, 0.5, first=40),
    Plan("straggler", "DATA", 1, 0.1),
    Plan("straggler", "FORWARD", 0, 0.05),
    Plan("rotating", "DATA", delay=1.0),
    Plan("rotating", "DATA", delay=0.3, epochs=True),
    Plan("rotating", "FORWARD", delay=0.5),
    Plan("rotating", "OPTIMIZER", delay=0.7),
    Plan("stall", "DATA", 1, 33, first=50, last=50),
    Plan("stall", "FORWARD", 0, 10, first=30, last=30, epochs=True),
    Plan("stall", "OPTIMIZER", 1, 20, first=70, last=70, buffers=True),
    Plan("stall", "FORWARD", 1, 4, first=85, last=85),
    Plan("hang", "FORWARD", 1, first=60, last=60),
    Plan("hang", "FORWARD", 0, first=20, last=20, accumulation=4),
    Plan("hang", "DATA", 0, first=40, last=40, buffers=True),
    Plan("hang", "DATA", 1, first=75, last=75, epochs=True),
    Plan("hang", "OPTIMIZER", 1, first=55, last=55, long_checkpoint=(0,)),
    Plan("input_bound", "DATA", delay=0.3),
    Plan("input_bound", "DATA", delay=0.8, epochs=True),
    Plan("input_bound", "DATA", delay=1.5, buffers=True),
    Plan("checkpoint_pressure", "CHECKPOINT", delay=0.3),
    Plan("checkpoint_pressure", "CHECKPOINT", delay=1.0),
    Plan("checkpoint_pressure", "CHECKPOINT", 0, 0.6),
    Plan("checkpoint_skew", "CHECKPOINT", 1, 0.4),
    Plan("checkpoint_skew", "CHECKPOINT", 0, 1.0),
    Plan("slowdown", "FORWARD", delay=1.0, first=25),
    Plan("slowdown", "BACKWARD", delay=0.5, first=40),
    Plan("slowdown", "OPTIMIZER", delay=2.0, first=30),
    Plan("straggler", "BACKWARD", 1, 1.0),
    Plan("straggler", "BACKWARD", 0, 0.3, buffers=True),
    Plan("straggler", "BACKWARD", 1, 0.6, first=45, epochs=True),
    Plan("straggler", "BACKWARD", 0, 0.5, accumulation=4),
    Plan("rotating", "BACKWARD", delay=0.7),
    Plan("stall", "BACKWARD", 0, 20, first=60, last=60),
    Plan("hang", "BACKWARD", 1, first=50, last=50),
    Plan("hang", "BACKWARD", 0, first=30, last=30, accumulation=4),
)


MESH_RANKS, MESH_STEPS, MICROBATCHES = 4, 32, 4
LAYOUTS = {
    "ddp": "DDP",
    "fsdp": "FSDP2",
    "tp": "DTensor tensor parallelism",
    "pp": "a pipeline",
    "fsdp_tp": "FSDP2 by tensor parallelism",
}


@dataclass(frozen=True)
class MeshPlan:
    cause: str
    layout: str
    phase: str | None = None
    rank: int | None = None
    delay: float = 0.0  # in steps
    first: int = 0
    gpipe: bool = False  # or else 1F1B

    def __str__(self) -> str:
        schedule = " (GPipe)" if self.gpipe else " (1F1B)"
        return f"{MESH_RANKS} ranks of {LAYOUTS[self.layout]}{schedule * (self.layout == 'pp')}"


def mesh_plans(layout: str, seed: int) -> list[MeshPlan]:
    """In a pipeline, delays go where no bubble hides any of them, so the loss is what was slept."""
    rng = random.Random(f"{layout} {seed}")
    plans = [MeshPlan(HEALTHY, layout, gpipe=gpipe) for gpipe in (False, True)]
    for delay in (FIFTH, TWENTIETH):
        for phase in ("DATA", "FORWARD", "BACKWARD", "OPTIMIZER"):
            rank, gpipe = rng.randrange(MESH_RANKS), rng.random() < 0.5
            if layout == "pp" and phase in ("DATA", "OPTIMIZER"):
                rank = 0
            elif layout == "pp" and not gpipe:
                rank = MESH_RANKS - 1
            first = rng.choice([0, 0, 2 * MESH_STEPS // 5])
            plans.append(MeshPlan("straggler", layout, phase, rank, delay, first, gpipe))
    return plans
