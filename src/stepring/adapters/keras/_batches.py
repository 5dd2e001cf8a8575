"""Times Keras's batches and its waits for input. Each back end fetches in a different place."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

from stepring._warn import warn_once
from stepring.adapters._fit import Fit
from stepring.adapters.keras._steps import batches_before, batches_left
from stepring.model import SKIPPED
from stepring.recording import Around, around, log_batch, on_error, size_of_batch

_STACKING_MODULE = "keras.src.trainers.data_adapters.data_adapter_utils"


class Batches:
    """A `BATCH` for each call of `train_function`. A subclass adds the `DATA` before it."""

    def __init__(
        self, fit: Fit, model: Any, source: Any, fail: Callable[[BaseException], None]
    ) -> None:
        self._steps, self._patches, self._fail = fit.steps, fit.patches, fail
        self._model = model
        self._source = source  # Keras's `EpochIterator`
        # Before version 3.7 it hands out batches, and since then the iterator to take them from.
        self._gives_batches = not hasattr(source, "_enumerate_iterator")
        self._per_call = int(model.steps_per_execution)
        self._accumulation = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        self._end_of_input: tuple[type[BaseException], ...] = (StopIteration,)
        self._train_function: object = None
        self._due = False  # the next call is the fit's, and not a callback's `train_on_batch`
        self._numbered: bool | None = None
        self._size = 1
        self._work: tuple[int, int] | None = None  # the open batch's samples and tokens
        self._epoch_is_new = False
        self._loader_start_ns = 0

    def hook(self, callbacks: object) -> None:
        self._wrap_train_function()
        self._patches.wrap(callbacks, "on_train_batch_begin", self._before_batch)
        self._patches.watch(callbacks, "on_train_batch_end", self._interrupt)
        name = "enumerate_epoch" if self._gives_batches else "_enumerate_iterator"
        if self._patches.wrap(self._source, name, self._enumerate):
            # A second try, as a whole epoch's waits depend on it.
            self._patches.wrap(self._source, name, self._enumerate)

    def begin_epoch(self, epoch: int) -> None:
        if self._numbered is not None:
            return
        # A fit that does not resume carries on from any earlier one in the same run.
        step = batches_before(epoch, self._source, self._model) if epoch else self._steps.next_step
        if step is None:
            warn_once(
                "keras-steps",
                f"cannot tell how many batches came before epoch {epoch}, so steps do not carry on"
                " from the checkpoint. Give steps_per_epoch, or restore the optimizer too.",
            )
        else:
            self._steps.resume(step)
        self._numbered = step is not None

    def _wrap_train_function(self) -> None:
        if self._patches.wrap(self._model, "train_function", self._call):
            self._train_function = self._model.train_function

    def _enumerate(self) -> Around:
        calls, error = yield None
        self._epoch_is_new = True
        hook = self._next_batches if self._gives_batches else self._next_call
        return None if error or type(calls) is map else map(around(next, hook), repeat(calls))

    def _next_call(self) -> Around:
        began = self._epoch_is_new and monotonic_ns()
        call, error = yield None
        if began:
            self._loader_start_ns, self._epoch_is_new = monotonic_ns() - began, False
        if error is None:
            return self._before_fetch(call)
        if not isinstance(error, StopIteration):
            self._fail(error)
        return None

    def _next_batches(self) -> Around:
        self._begin_data()
        _, error = yield None
        if isinstance(error, StopIteration):
            self._steps.end("DATA", SKIPPED)
        elif error is not None:
            self._fail(error)

    def _before_batch(self) -> Around:
        self._steps.end("DATA")
        _, error = yield None
        if error is not None:
            self._interrupt(error)
        elif self._steps.recording:
            self._due = True
            if getattr(self._model, "train_function", None) is not self._train_function:
                self._wrap_train_function()  # a callback has compiled the model again

    def _call(self, *args: Any) -> Around:
        if not self._due:
            return
        self._due, self._size = False, 1
        result, error = yield self._before_call(args)
        work, self._work = self._work, None
        if error is not None:
            self._interrupt(error)
            return
        if "DATA" in self._steps:
            self._missed_fetch()
        logs = result[0] if type(result) is tuple and result else result  # JAX adds its state
        log_batch(self._steps, work, logs.get("loss") if isinstance(logs, dict) else None)
        self._steps.end_batch()
        if self._size > 1 and self._steps.recording:
            self._steps.resume(self._steps.next_step + self._size - 1)

    def _interrupt(self, error: BaseException) -> None:
        if not isinstance(error, self._end_of_input):
            self._fail(error)
            return
        if self._steps.in_batch and self._numbered:
            self._steps.resume(self._steps.next_step - 1)  # there was no such batch
        self._steps.end("DATA", SKIPPED)
        self._steps.end_batch(SKIPPED)

    # What a back end does differently.

    def _before_fetch(self, call: Any) -> Any:
        """What the loop is to get in place of `call`, if anything."""

    def _before_call(self, args: tuple[Any, ...]) -> Any:
        """What to call `train_function` with in place of `args`, if anything."""
        self._begin_batch(batches_left(self._source, self._per_call) if self._per_call > 1 else 1)

    def _missed_fetch(self) -> None:
        """A new function has fetched in some other way."""
        self._steps.end("DATA", SKIPPED)
        self._begin_batch(1)

    # Events.

    def _begin_data(self) -> None:
        if not self._numbered:
            self._steps.begin_fetch()
            return
        step, since_ns = self._steps.next_step, 0
        if self._loader_start_ns:
            since_ns, self._loader_start_ns = monotonic_ns() - self._loader_start_ns, 0
        self._steps.begin_fetch(step, step // self._accumulation, since_ns)

    def _begin_batch(self, size: int) -> None:
        self._size, step = size, self._steps.next_step
        counted: dict[str, object] | None = None
        if self._per_call > 1 or not self._numbered:
            counted = {"batches": size, "stepring.batches": size} if size > 1 else {"batches": size}
        if not self._numbered:
            self._steps.begin_batch(attributes=counted)
        else:
            self._steps.begin_batch(step, step // self._accumulation, 0, counted)


class _JaxBatches(Batches):
    """`train_function(state, iterator)` fetches first."""

    def hook(self, callbacks: object) -> None:
        self._timed_next = around(next, self._fetch)
        self._alone = sys.modules["jax"].process_count() == 1  # or a shape is of all ranks' batch
        super().hook(callbacks)

    def _before_call(self, args: tuple[Any, ...]) -> Any:
        if len(args) != 2 or not hasattr(args[1], "__next__"):
            return super()._before_call(args)
        self._begin_data()
        return (args[0], map(self._timed_next, repeat(args[1]))), {}

    def _fetch(self) -> Around:
        fetched, error = yield None
        if error is None and "DATA" in self._steps:
            self._begin_batch(1 if self._per_call == 1 else self._count(fetched))
            if self._per_call == 1 and self._alone:
                self._work = size_of_batch(fetched)

    def _count(self, fetched: Any) -> int:
        """Keras fetches the batches of a call as one stack, or as a list if they do not stack."""
        if type(fetched).__name__ == "PartialBatchList":
            return len(fetched)
        if hasattr(sys.modules.get(_STACKING_MODULE), "super_batch_iterator"):
            return len(sys.modules["jax"].tree_util.tree_leaves(fetched)[0])
        return batches_left(self._source, self._per_call)  # older versions fetch one by one


class _TensorFlowBatches(Batches):
    """`train_function(iterator)` takes only TensorFlow's own iterators, so it is lent a method."""

    def hook(self, callbacks: object) -> None:
        self._end_of_input += (sys.modules["tensorflow"].errors.OutOfRangeError,)
        # Otherwise the fetch is part of a graph, where Python sees nothing of it.
        code = getattr(self._model.train_function, "__code__", None)
        self._fetches_eagerly = self._per_call == 1 and "get_next_as_optional" in getattr(
            code, "co_names", ()
        )
        if self._per_call == 1 and not self._fetches_eagerly:
            self._patches.missing.append("fetch outside the graph of train_function")
        self._get_next = around(operator.call, self._fetch)
        self._get_value = around(operator.call, self._take)
        super().hook(callbacks)

    def _next_batches(self) -> Around:
        return self._next_call()  # on this back end they were always iterators

    def _before_call(self, args: tuple[Any, ...]) -> Any:
        if not (self._fetches_eagerly and hasattr(args[0], "get_next_as_optional")):
            return super()._before_call(args)
        fetch = type(args[0]).get_next_as_optional
        vars(args[0])["get_next_as_optional"] = partial(self._get_next, fetch, args[0])
        self._begin_data()
        return None

    def _fetch(self, fetch: object, iterator: object) -> Around:
        """Asking the `tf.experimental.Optional` ourselves if it has a value would cost an op."""
        vars(iterator).pop("get_next_as_optional", None)
        optional, error = yield None
        if error is not None:
            return None
        get_value = partial(self._get_value, optional.get_value)
        return SimpleNamespace(has_value=optional.has_value, get_value=get_value)

    def _take(self) -> Around:
        fetched, error = yield None
        if error is None and "DATA" in self._steps:
            self._begin_batch(1)
            self._work = size_of_batch(fetched)

    def _missed_fetch(self) -> None:
        self._fetches_eagerly = False
        super()._missed_fetch()


class _TorchBatches(Batches):
    """The loop fetches before the batch's hooks, and hands `train_function` a list of batches."""

    def hook(self, callbacks: object) -> None:
        model, patches = self._model, self._patches
        self._end_of_input = ()  # this loop catches nothing
        self._watched_next = on_error(next, self._end_fetch)
        self._asks: Iterator[Any] = iter(())
        super().hook(callbacks)
        # Only in Keras's own `train_step` is it known what lies between these two calls.
        self._has_phases = (
            self._per_call == 1
            and not model.jit_compile
            and getattr(model.train_step, "__module__", "").startswith("keras.")
            and patches.wrap(model, "optimizer.scale_loss", self._scale_loss)
            and patches.wrap(model, "optimizer.apply", self._apply)
        )
        self._optimizer = model.optimizer

    def _before_fetch(self, call: Any) -> Any:
        self._begin_data()
        self._asks = repeat(call[-1], sys.maxsize)
        return (*call[:-1], map(self._watched_next, self._asks))

    def _end_fetch(self, error: BaseException) -> None:
        if not isinstance(error, StopIteration):
            self._fail(error)
        elif sys.maxsize - operator.length_hint(self._asks) == 1:  # else a short call follows
            self._steps.end("DATA", SKIPPED)

    def _before_call(self, args: tuple[Any, ...]) -> Any:
        self._begin_batch(len(args[0]) if isinstance(args[0], list) else self._per_call)
        if self._per_call == 1 and isinstance(args[0], list) and args[0]:
            self._work = size_of_batch(args[0][0])
        if self._has_phases and self._model.optimizer is self._optimizer:
            self._steps.begin_phase("FORWARD")

    def _scale_loss(self) -> None:
        if self._steps.phase == "FORWARD":
            self._steps.begin_phase("BACKWARD")

    def _apply(self) -> Around:
        if self._steps.phase == "BACKWARD":
            self._steps.end("BACKWARD")
            self._steps.begin_phase("OPTIMIZER")
            _, error = yield None
            if error is None:
                self._steps.end_phase()


def batches_for(backend: str) -> type[Batches]:
    known = {"jax": _JaxBatches, "tensorflow": _TensorFlowBatches, "torch": _TorchBatches}
    return known.get(backend, Batches)
