"""Marks the spans of calls with no loader whose names may be wrong.

Only the model's mode names them: VALIDATION in eval mode, and INFERENCE in train mode. That is
taken as sure if the calls' inputs and their place in the loop say the same.
"""

from dataclasses import dataclass, field

from stepring.adapters.torch.loop._acts import Call
from stepring.adapters.torch.loop._inputs import ONE_EXAMPLE, UNKNOWN
from stepring.model import INFERENCE, UNSURE_VALIDATION, UNUSED_FORWARD
from stepring.recording import DoubtsBase, StepMachine

_FEW = 2  # calls, one for each split of the data
_PAUSE_NS = 1_000_000
_MOST_SIZES = _MOST_HELD = 64


@dataclass(slots=True)
class Evidence:
    """Of one span's calls."""

    calls: int = 0
    pauses: int = 0  # longer than the call before, as an environment's step may be
    frozen: bool = False  # no optimizer updates one of the models
    sizes: dict[int, int] = field(default_factory=dict)  # how many calls had each
    latest: Call | None = None

    def add(self, call: Call, *, frozen: bool) -> None:
        if (before := self.latest) is not None:
            self.pauses += call.start - before.end > max(before.end - before.start, _PAUSE_NS)
        size = call.size if call.size in self.sizes or len(self.sizes) < _MOST_SIZES else UNKNOWN
        self.sizes[size] = self.sizes.get(size, 0) + 1
        self.calls, self.frozen, self.latest = self.calls + 1, self.frozen or frozen, call


class Doubts(DoubtsBase):
    def __init__(self, steps: StepMachine) -> None:
        self.held: list[tuple[str, Evidence]] = []  # came before training, so not yet judged
        self._steps = steps
        self._sizes: set[int] = set()  # of training's inputs
        self._led: set[str] = set()  # names of spans that came before training, as rollouts must
        self._latest: dict[str, tuple[int, int]] = {}  # the next step and `updates`, at each's end

    def add_training(self, size: int) -> None:
        if size != UNKNOWN and len(self._sizes) < _MOST_SIZES:
            self._sizes.add(size)

    def add_span(self, name: str, evidence: Evidence, end: int) -> None:
        step, updates = self._latest.get(name, (self._steps.next_step, 0))
        self._latest[name] = self._steps.next_step, self.updates
        if not self.trained and len(self.held) < _MOST_HELD:
            self._led.add(name)
            self.held.append((name, evidence))
            return
        each_step = step != self._steps.next_step and self.updates - updates <= 1
        for its in [its for its_name, its in self.held if its_name == name] + [evidence]:
            self._judge(name, its, each_step, end)
        self.held = [each for each in self.held if each[0] != name]

    def settle(self) -> None:
        held, self.held = self.held, []
        for name, evidence in held:
            self._judge(name, evidence, False, 0)

    def _judge(self, name: str, evidence: Evidence, each_step: bool, at: int) -> None:
        if name == INFERENCE:
            if name not in self._led or not self._makes_samples(evidence, each_step):
                self._steps.mark(UNUSED_FORWARD, at)
        elif each_step or not self._reads_held_out(evidence):
            self._steps.mark(UNSURE_VALIDATION, at)

    def _makes_samples(self, evidence: Evidence, each_step: bool) -> bool:
        """It acts on less than a batch at a time, or generates for every step."""
        least = max(min(self._sizes, default=UNKNOWN), ONE_EXAMPLE + 1)
        small = sum(count for size, count in evidence.sizes.items() if UNKNOWN < size < least)
        return evidence.calls > _FEW and (each_step or 2 * small > evidence.calls)

    def _reads_held_out(self, evidence: Evidence) -> bool:
        """It takes a whole set in one call, or one batch like training's after another."""
        sizes = self._sizes - {ONE_EXAMPLE}
        if evidence.frozen or not self._sizes:  # it may be making training's targets or features
            return False
        if evidence.calls <= _FEW:
            return min(evidence.sizes) >= min(sizes, default=ONE_EXAMPLE + 1)
        unlike = evidence.calls - sum(evidence.sizes.get(size, 0) for size in sizes)
        return unlike <= min(_FEW, evidence.calls // 3) and 2 * evidence.pauses < evidence.calls
