"""Records a loop's batches and their forward passes, and says where one ends."""

from collections import deque
from typing import NamedTuple

from stepring.adapters.torch.loop._acts import Pass
from stepring.adapters.torch.loop._autograd import Autograd
from stepring.adapters.torch.loop._doubts import Doubts
from stepring.adapters.torch.loop._inputs import is_later_slice
from stepring.adapters.torch.loop._modules import Model, Models
from stepring.model import HOST_LOOP, NEW_TRAINING, SKIPPED, UNUSED_FORWARD
from stepring.recording import BatchesBase, StepMachine

_SETTLED = 4  # batches, by which each of a training's optimizers is taken to have stepped
_FEW_REPEATS = 2  # of a model's call that feed nothing, as when its own output is the target
_MOST_REPEATS = 1 << 16  # that are kept, since a backward pass may never come
_MOST_PASSES, _MOST_STEPS = 256, 16  # of a batch


class Repeat(NamedTuple):
    """A further call, with gradients, of one of the batch's models."""

    start: int
    node: int  # the number of autograd's next node
    returned: int  # the call before it


class Batches(BatchesBase):
    def __init__(self, steps: StepMachine, models: Models, doubts: Doubts) -> None:
        self.stepped: list[int] = []
        self.called: list[Model] = []  # with gradients
        self.repeats: deque[Repeat] = deque(maxlen=_MOST_REPEATS)
        self.source: Pass | None = None
        self._steps, self._models, self._doubts = steps, models, doubts
        self._loader: Pass | None = None  # that fed the latest batch to have one
        self._splits = False  # the loop cuts what it fetches into several passes
        self._most_repeats = _FEW_REPEATS  # that were seen to be one batch's
        self._optimizers: set[int] = set()  # that have stepped in this training
        self._began_at = 0  # this training's first batch

    def _begin_training(self, since: int) -> None:
        steps, age = self._steps, self.count - self._began_at
        self._began_at, self._optimizers, self._sole = self.count, set(), 0
        self._loader, self._splits = None, False
        if age >= _SETTLED:  # a loop that makes a model or an optimizer at every turn is one
            steps.mark(NEW_TRAINING, since)
        if not self.count and steps.recorder is not None and self._models.are_on_host():
            steps.mark(HOST_LOOP, since)

    def lose_track(self) -> None:
        """A hook failed, so the next forward pass after a backward pass is another batch's."""
        self.passes, self.called, self.source = self.passes and _MOST_PASSES + 1, [], None

    # Forward passes.

    def add_repeat(self, start: int, node: int) -> None:
        self.repeats.append(Repeat(start, node, self.last))

    def leave_out_unused(self, autograd: Autograd, outputs: object) -> None:
        """The batch began too soon if its first calls do not feed its first backward pass."""
        repeats = list(self.repeats)
        self.repeats.clear()
        if self.passes or len(repeats) <= self._most_repeats:
            return
        node = autograd.first_node(outputs, 0) or 0
        unused = [each for each in repeats if each.node <= node]
        if len(unused) <= _FEW_REPEATS or self._steps.recorder is None:
            self._most_repeats = len(repeats)
            return
        last, returned, called, start = self.last, self.returned, self.called, unused[-1].start
        self.last = self.returned = unused[-1].returned
        self.end(SKIPPED)
        self._steps.mark(UNUSED_FORWARD, self.last)
        self.begin(start, self.source, None)
        self.call(start)
        self.last, self.returned, self.called = last, returned, called

    # Where a batch ends.

    def goes_on_with(self, models: list[Model], inputs: object) -> bool:
        """Whether a forward pass that follows a backward pass is still the same batch's."""
        if self.renewed or self.passes > _MOST_PASSES or len(self.stepped) > _MOST_STEPS:
            return False
        if self.stepped:
            return self.awaits_optimizer(*models)
        if self.fetched and self.called[:1] == models[:1]:
            return False
        owners = {self._models.owners(each) for each in self.called + models}
        if len(owners - {frozenset()}) > 1:  # models that train in turn, as in a GAN
            return True
        if not self.fetched:
            self._splits = self._has_one_fetch(inputs)
        return self._splits and not self.fetched

    def _has_one_fetch(self, inputs: object) -> bool:
        """Whether another pass can only be on more of the same item, as no other is in hand."""
        loader = self._loader
        if loader is None or loader.batches > loader.items:
            return False
        if self._in_step:
            return True
        # A loader that looks ahead fetches more for its first batch, and nothing for its last.
        if loader.batches == 1:
            return self._splits or is_later_slice(inputs)
        return self._splits and loader.exhausted

    def awaits_optimizer(self, *models: Model) -> bool:
        """Whether a model has had a forward pass, and no update yet."""
        owners = map(self._models.owners, (*self.called, *models))
        return any(each and each.isdisjoint(self.stepped) for each in owners)

    def _have_all_stepped(self) -> bool:
        """After a step that was not the sole optimizer's: whether no other can be due."""
        stepped = set(self.stepped)
        self._optimizers |= stepped
        self._sole = self.stepped[0] if len(self._optimizers) == 1 else 0
        if self.count - self._began_at > _SETTLED:
            return len(stepped) == len(self._optimizers) and (
                len(stepped) >= len(self._models.optimizers) or not self.awaits_optimizer()
            )
        return len(stepped) >= len(self._models.optimizers)
