"""Finds the size and the loss of a plain loop's batch, and logs them at its backward pass.

The size is that of what a loader gave or, in a loop with none, of the model's arguments.
"""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from stepring.adapters._loaders import loader_rows
from stepring.adapters.torch.loop._acts import Pass
from stepring.recording import Around, Flag, Sizes, WorkBase

_MOST_SOURCES = 8


class Work(WorkBase):
    """Is told only of the thread that trains. It keeps no tensor beyond the next backward pass."""

    _queues: dict[Pass, Sizes]

    def __init__(self, resting: Flag) -> None:
        self._resting = resting
        self.forget()

    def forget(self) -> None:
        super().forget()
        self._sequence_first: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._wrapped = False

    def _add_queue(self, source: Pass, iterator: object) -> Sizes:
        if len(self._queues) == _MOST_SOURCES:
            del self._queues[next(iter(self._queues))]
        queue = self._queues[source] = Sizes(loader_rows(iterator))
        return queue

    def _choose_queue(self) -> None:
        """Keep that of the loader which feeds the batch. None, if several do."""
        held = [source for source, queue in self._queues.items() if queue]
        live = [source for source in held if not source.is_over()] or held[-1:]
        if len(live) == 1:
            self._queues = {live[0]: self._queues[live[0]]}
        else:
            self._queues, self.needs_calls = {}, self.needs_calls and not live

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
