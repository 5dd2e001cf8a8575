"""What the job got through, and the numbers that it logged. docs/throughput.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stepring.model.report._json import NOT_IN_JSON


class Stretch(NamedTuple):
    """Consecutive steps of a series. The figures are None if none of its values was finite."""

    attempt: int
    first_step: int
    last_step: int
    mean: float | None
    min: float | None
    max: float | None
    nonfinite: int = 0  # how many of its values


@dataclass(frozen=True, slots=True)
class Throughput:
    """The whole job's. The rates are over the time of its steps, and None where unknown."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    flops_per_s: float | None = None
    samples: float | None = None  # in all, with no step counted twice
    tokens: float | None = None
    inferred: tuple[str, ...] = ()  # those of `samples` and `tokens` that were counted from shapes
    notes: tuple[str, ...] = ()
    series: Mapping[str, tuple[Stretch, ...]] = field(default_factory=dict, metadata=NOT_IN_JSON)


@dataclass(frozen=True, slots=True)
class Logged:
    """One reading, such as the loss, over all ranks. None stands for what was not finite."""

    first: float | None
    last: float | None
    min: float | None
    max: float | None
    first_nonfinite_step: int | None
    series: tuple[Stretch, ...] = field(default=(), metadata=NOT_IN_JSON)
