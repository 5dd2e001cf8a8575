"""What a detector is, and what it gives the rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from stepring.diagnosis.detectors._extent import Extent
from stepring.run import Attempt, Process, Samples
from stepring.steps import FileCalls, Mask, Numbers, Seconds, Signal, Values, Window, WindowReader

FAINT = 4  # a delay so many times smaller than a straggler's usual one is not its doing


class Loss(NamedTuple):
    """When and on whom a subject's time was lost, which is where its cause must show."""

    by_step: Values
    places: Numbers  # of each step's culprit; -1 where it may be any rank
    against: Literal["peers", "neighbours", "past"]  # other ranks, the steps nearby, or the best
    others_s: Values | float = 0.0  # by step, what is another finding's to explain
    alike: Values | None = None  # with like losses, which samples cannot tell from it
    recurs: bool = False  # so often that no samples are without them


@dataclass(frozen=True, eq=False)
class Scope:
    """A kind of subject. Its name and its metrics' names are frozen once released."""

    name: str
    metrics: Mapping[str, str]  # with their meanings
    in_window: bool = True  # its rules also see the window's metrics, and the devices'
    by_culprit: bool = False  # another rank or phase makes another finding
    one_off: bool = False  # the steps between two subjects are no part of their finding
    symptoms: bool = False  # the culprit's devices are looked at
    loss: Callable[[Window, Subject], Loss] | None = None  # if its findings are to have causes
    size: str = ""  # a metric: a finding leaves out the steps in which it is FAINT
    # Metrics that are the host's wait in a phase, which queued device work can swell.
    waits: Mapping[str, str] = field(default_factory=dict)
    # Which other costs in a window may be the same seconds as its own: other waits for the last
    # rank, those that have grown since the attempt's best window, none, or any.
    overlaps: Literal["waits", "growth", "nothing", "anything"] = "anything"


@dataclass(frozen=True)
class Subject:
    """Something for the rules to judge: its measures, and whom and when they concern."""

    scope: Scope
    metrics: dict[str, float]
    steps: tuple[int, int]  # the first and the last
    start_ns: int
    end_ns: int
    rank: int | None = None
    ranks: Sequence[int] = ()
    phase: str | None = None
    step: int | None = None
    samples: Mapping[tuple[str, ...], int] = field(default_factory=dict)  # of its stacks
    by_phase: Mapping[str, float] = field(default_factory=dict)  # shares, if `phase` has not all
    extent: Extent = field(default_factory=Extent)  # the steps that it hit, if not all
    hidden_s: float = 0.0  # lost beyond its cost, to lesser culprits that it hides
    within_noise: bool = False  # a busy host could have made it


class Present(NamedTuple):
    """An attempt as it stands, or as it stood when it died."""

    attempt: Attempt
    reader: WindowReader
    # The latest time at which a process is known to have had nothing to say.
    alive_ns: Callable[[Process], int]
    samples: Samples


class Surroundings(NamedTuple):
    """What a run has beside its ranks' steps."""

    ranks: Mapping[int, Process]
    samples: Samples
    file_calls: FileCalls


class Detector:
    """One is made for each attempt, if a rule has one of its scopes. It may keep some state."""

    scopes: ClassVar[tuple[Scope, ...]]
    signals: ClassVar[tuple[Signal, ...]] = ()  # that it needs in the step table

    def detect(self, window: Window) -> Iterable[Subject]:
        """Is given each window once, in order."""
        return ()

    def examine(self, window: Window, around: Surroundings) -> Iterable[Subject]:
        """The same, for one that needs more than the steps."""
        return ()

    def watch(self, present: Present) -> Iterable[Subject]:
        """What is so now. It is asked again each time that the run is read."""
        return ()

    def blind_spot(self, window: Window) -> str | None:
        """A note on what the record cannot show, and what would."""
        return None


def loss_on(window: Window, subject: Subject, late_s: Seconds) -> Loss:
    """In each step, that of the latest of the subject's ranks. `late_s` is by step and rank."""
    late = np.where(np.isin(window.table.ranks, subject.ranks), late_s, -1)
    return Loss(np.maximum(late.max(axis=1), 0).astype(float), late.argmax(axis=1), "peers")


def subject_over(
    window: Window,
    scope: Scope,
    metrics: Mapping[str, float],
    where: Mask | None = None,
    *,
    places: npt.ArrayLike = (),
    phase: str | None = None,
    step: int | None = None,
    shared: bool = False,
) -> Subject:
    """`where` picks steps, and `places` ranks: the worst first, unless the blame is `shared`."""
    table = window.table
    first, last = (0, -1) if where is None else np.flatnonzero(where)[[0, -1]]
    ranks = table.ranks[np.asarray(places, int)].tolist()
    return Subject(
        scope,
        {name: float(value) for name, value in metrics.items()},
        (int(table.steps[first]), int(table.steps[last])),
        int(table.end_ns[first - 1]) if first else table.start_ns,
        int(table.end_ns[last]),
        rank=ranks[0] if len(ranks) == 1 or (ranks and not shared) else None,
        ranks=sorted(ranks),
        phase=phase,
        step=step,
    )
