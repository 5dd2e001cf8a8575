"""Finds the size and the loss of a plain loop's batch, and logs them at its backward pass.

The size is that of what a loader gave or, in a loop with none, of the model's arguments.
"""

import sys
from collections import deque
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from stepring.adapters._loaders import loader_rows
from stepring.recording import Around, Flag, StepMachine, log_batch, size_of_batch

Size = tuple[int, int]  # samples and tokens, with 0 for unknown
Arguments = tuple[object, ...]

_MOST_AHEAD = 2  # batches that are fetched and not yet trained on, as when a loader looks ahead
_MOST_SOURCES = 8


class _Source(Protocol):
    def is_over(self) -> bool: ...


class _Queue(deque[Size]):
    rows = 0  # the loader's batch size


class Work:
    """Is told only of the thread that trains. It keeps no tensor beyond the next backward pass."""

    def __init__(self, resting: Flag) -> None:
        self._resting = resting
        self.forget()

    def forget(self) -> None:
        self.needs_calls = True  # no batch has come from a loader
        self._queues: dict[_Source, _Queue] = {}
        self._module = 0  # the id of the first that was called with gradients
        self._arguments: Size | None = None
        self._sequence_first: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._given: Any = None  # the loss as the program knows it, before a wrapper scaled it
        self._wrapped = False
        self._batch = -1
        self._in_turns = False  # several optimizers have a loss each, as in a GAN

    def fetched(self, source: _Source, iterator: object, item: object) -> None:
        if (queue := self._queues.get(source)) is None:
            if len(self._queues) == _MOST_SOURCES:
                del self._queues[next(iter(self._queues))]
            queue = self._queues[source] = _Queue()
            queue.rows = loader_rows(iterator)
        if len(queue) <= _MOST_AHEAD:
            queue.append(size_of_batch(item, queue.rows))

    def called(self, module: Any, args: object) -> None:
        """With gradients on. A model that is called twice may see one batch twice, or two."""
        if self._module:
            if self._module == id(module):
                self._arguments = None
            return
        self._module, (samples, tokens) = id(module), size_of_batch(args)
        self._arguments = (0 if self._may_be_sequence_first(module) else samples), tokens

    def _may_be_sequence_first(self, module: Any) -> bool:
        if type(module).__hash__ is None:
            return True
        if (known := self._sequence_first.get(module)) is None:
            parts = module.modules() if hasattr(module, "modules") else ()
            known = any(vars(each).get("batch_first") is False for each in parts)
            self._sequence_first[module] = known
        return known

    # What scales a loss on its way to autograd.

    def scale(self, scaler: object, /, *args: Any, **kwargs: Any) -> None:
        loss = args[0] if args else None
        if not (self._wrapped or self._resting) and isinstance(loss, sys.modules["torch"].Tensor):
            self._given = None if loss.ndim else loss.detach()

    def wrapped_backward(self, wrapper: object, /, *args: Any, **kwargs: Any) -> Around:
        if not (self._wrapped or self._resting):
            self._given, self._wrapped = args[0] if args else kwargs.get("loss"), True
            try:
                yield None
            finally:
                self._given, self._wrapped = None, False

    # A batch's backward passes.

    def learn(self, steps: StepMachine, batch: int, optimizers: int, args: Arguments) -> None:
        """`batch` numbers the open one, and `args` are those of `torch.autograd.backward`."""
        loss = args[0] if len(args) == 1 or (args and args[1] is None) else None
        given, size = self._given, self._arguments
        self._given = self._arguments = None
        self._module = 0
        first = batch != self._batch
        if optimizers > 1:
            self._in_turns |= not first
            if self._in_turns or self._batch < 0:  # the first batch has yet to show which it is
                loss = None
        self._batch = batch
        if first and self._queues:
            size = self._take(size)
        elif not (self.needs_calls and (first or optimizers <= 1)):
            size = None
        log_batch(steps, size, loss if given is None or loss is None else given)

    def _take(self, otherwise: Size | None) -> Size | None:
        queues = self._queues
        if len(queues) > 1:
            held = [source for source, queue in queues.items() if queue]
            live = [source for source in held if not source.is_over()] or held[-1:]
            if len(live) != 1:  # none, or several loaders feed one batch
                self._queues, self.needs_calls = {}, self.needs_calls and not live
                return otherwise if self.needs_calls else None
            queues = self._queues = {live[0]: queues[live[0]]}
        (queue,) = queues.values()
        if 0 < len(queue) <= _MOST_AHEAD:
            self.needs_calls = False
            return queue.popleft()
        queue.clear()
        return otherwise if self.needs_calls else None
