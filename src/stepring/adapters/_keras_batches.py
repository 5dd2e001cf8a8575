"""Times Keras's batches and its waits for input. Each back end fetches in a different place."""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from time import monotonic_ns
from typing import Any

from stepring.adapters._keras_steps import batches_before, batches_left
from stepring.adapters._patches import Method, Patches
from stepring.recording._recorder import Recorder
from stepring.recording._status import OK, SKIPPED
from stepring.recording._warn import warn_once

__all__ = ["Batches", "batches_for"]

_STACKING_MODULE = "keras.src.trainers.data_adapters.data_adapter_utils"


class Batches:
    """A `BATCH` for each call of `train_function`. A subclass adds the `DATA` before it."""

    def __init__(
        self,
        recorder: Recorder,
        model: Any,
        source: Any,
        patches: Patches,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._recorder = recorder
        self._emit = recorder.emit
        self._model = model
        self._source = source  # Keras's `EpochIterator`
        self._patches = patches
        self._fail = fail
        self._per_call = int(model.steps_per_execution)
        self._accumulation = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        self._end_of_input: tuple[type[BaseException], ...] = (StopIteration,)
        self._recording = True
        self._train_function: object = None
        self._due = False  # the next call is the fit's, and not a callback's `train_on_batch`
        self._placed = False
        self._numbered = False
        self._size = 1
        self._open: str | None = None  # the END of the open DATA or BATCH
        self._phase: str | None = None  # the END of the open span within the batch
        self._loader_start_ns = 0

    def hook(self, callbacks: object) -> None:
        self._wrap_train_function()
        self._patches.wrap(callbacks, "on_train_batch_begin", self._before_batch)
        self._patches.wrap(callbacks, "on_train_batch_end", self._after_batch)
        self._patches.wrap(self._source, "_enumerate_iterator", self._enumerate)

    def begin_epoch(self, epoch: int) -> None:
        if self._placed:
            return
        self._placed = True
        # A fit that does not resume carries on from any earlier one in the same run.
        step = batches_before(epoch, self._source, self._model) if epoch else self._recorder.step
        if step is None:
            warn_once(
                "keras-steps",
                f"cannot tell how many batches came before epoch {epoch}, so steps do not carry on"
                " from the checkpoint. Give steps_per_epoch, or restore the optimizer too.",
            )
        else:
            self._recorder.step = step
            self._numbered = True

    def stop(self, status: int) -> None:
        """End all that is open. Nothing more is recorded."""
        self._unwind(status)
        self._recording = self._due = False

    # Wrappers.

    def _wrap_train_function(self) -> None:
        if self._patches.wrap(self._model, "train_function", self._call):
            self._train_function = self._model.train_function

    def _enumerate(self, enumerate_epoch: Method, /) -> Iterator[Any]:
        began = monotonic_ns()
        try:
            for call in enumerate_epoch():
                if began:
                    self._loader_start_ns, began = monotonic_ns() - began, 0
                yield self._before_fetch(call)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail(error)
            raise

    def _before_batch(self, hooks: Method, /, *args: Any, **kwargs: Any) -> None:
        if self._open is not None:
            self._unwind(OK)
        try:
            hooks(*args, **kwargs)
        except BaseException as error:
            self._interrupt(error)
            raise
        self._due = self._recording
        if self._due and getattr(self._model, "train_function", None) is not self._train_function:
            self._wrap_train_function()  # a callback has compiled the model again

    def _after_batch(self, hooks: Method, /, *args: Any, **kwargs: Any) -> None:
        try:
            hooks(*args, **kwargs)
        except BaseException as error:
            self._interrupt(error)
            raise

    def _call(self, function: Method, /, *args: Any) -> Any:
        if not self._due:
            return function(*args)
        self._due = False
        try:
            result = self._train(function, args)
        except BaseException as error:
            self._interrupt(error)
            raise
        if self._phase is not None:
            self._enter_phase(None, None)
        self._open = None
        self._emit("BATCH_END")
        if self._size > 1:
            self._recorder.step += self._size - 1
        return result

    def _interrupt(self, error: BaseException) -> None:
        if not isinstance(error, self._end_of_input):
            self._fail(error)
            return
        if self._open == "BATCH_END" and self._numbered:
            self._recorder.step -= 1  # there was no such batch
        self._unwind(SKIPPED)

    # What a back end does differently.

    def _before_fetch(self, call: Any) -> Any:
        return call

    def _train(self, function: Method, args: tuple[Any, ...]) -> Any:
        self._begin_batch(batches_left(self._source, self._per_call) if self._per_call > 1 else 1)
        return function(*args)

    # Events.

    def _begin_data(self) -> None:
        self._open = "DATA_END"
        step = self._recorder.step
        if not self._numbered:
            self._emit("DATA_START")
        elif self._loader_start_ns:
            since_ns, self._loader_start_ns = monotonic_ns() - self._loader_start_ns, 0
            attributes: dict[str, object] = {"global_step": step // self._accumulation}
            self._recorder._record("DATA_START", step, attributes, OK, since_ns)
        else:
            self._emit("DATA_START", step, global_step=step // self._accumulation)

    def _begin_batch(self, size: int) -> None:
        if self._open is not None:
            self._emit(self._open)
        self._open, self._size = "BATCH_END", size
        step = self._recorder.step
        if self._per_call == 1 and self._numbered:
            self._emit("BATCH_START", step, global_step=step // self._accumulation)
        elif self._numbered:
            self._emit("BATCH_START", step, global_step=step // self._accumulation, batches=size)
        else:
            self._emit("BATCH_START", batches=size)

    def _enter_phase(self, start: str | None, end: str | None) -> None:
        if self._phase is not None:
            self._emit(self._phase)
        self._phase = end
        if start is not None:
            self._emit(start)

    def _unwind(self, status: int) -> None:
        for end in (self._phase, self._open):
            if end is not None:
                self._recorder._record(end, status=status)
        self._phase = self._open = None


class _JaxBatches(Batches):
    """`train_function(state, iterator)` fetches first, so fetching for it changes no order."""

    def _train(self, function: Method, args: tuple[Any, ...]) -> Any:
        if len(args) != 2 or not hasattr(args[1], "__next__"):
            return super()._train(function, args)
        state, iterator = args
        self._begin_data()
        fetched = next(iterator)
        self._begin_batch(1 if self._per_call == 1 else self._count(fetched))
        return function(state, chain((fetched,), iterator))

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
        super().hook(callbacks)

    def _train(self, function: Method, args: tuple[Any, ...]) -> Any:
        fetch = getattr(args[0], "get_next_as_optional", None) if self._fetches_eagerly else None
        if fetch is None:
            return super()._train(function, args)
        attributes = vars(args[0])
        attributes["get_next_as_optional"] = lambda: _Fetched(fetch(), self)
        self._begin_data()
        try:
            result = function(*args)
        finally:
            del attributes["get_next_as_optional"]
        if self._open == "DATA_END":  # a new function, which fetches in some other way
            self._fetches_eagerly = False
            self._unwind(SKIPPED)
            self._begin_batch(1)
        return result


class _Fetched:
    """A `tf.experimental.Optional`. Asking it ourselves if it has a value would cost an op."""

    __slots__ = ("_batches", "_optional")

    def __init__(self, optional: Any, batches: Batches) -> None:
        self._optional = optional
        self._batches = batches

    def has_value(self) -> Any:
        return self._optional.has_value()

    def get_value(self) -> Any:
        value = self._optional.get_value()
        self._batches._begin_batch(1)
        return value


class _TorchBatches(Batches):
    """The loop fetches before the batch's hooks, and hands `train_function` a list of batches."""

    def hook(self, callbacks: object) -> None:
        model, patches = self._model, self._patches
        self._end_of_input = ()  # this loop catches nothing
        self._iterator: Iterator[Any] = iter(())
        self._has_fetched = False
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
        if not self._recording:
            return call
        self._iterator, self._has_fetched = call[-1], False
        self._begin_data()
        return (*call[:-1], self)

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            if not self._has_fetched:
                self._unwind(SKIPPED)
            raise
        except BaseException as error:
            self._fail(error)
            raise
        self._has_fetched = True
        return batch

    def _train(self, function: Method, args: tuple[Any, ...]) -> Any:
        self._begin_batch(len(args[0]) if isinstance(args[0], list) else self._per_call)
        if self._has_phases and self._model.optimizer is self._optimizer:
            self._phase = "FORWARD_END"
            self._emit("FORWARD_START")
        return function(*args)

    def _scale_loss(self, scale: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._phase == "FORWARD_END":
            self._enter_phase("BACKWARD_START", "BACKWARD_END")
        return scale(*args, **kwargs)

    def _apply(self, apply: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._phase != "BACKWARD_END":
            return apply(*args, **kwargs)
        self._enter_phase("OPTIMIZER_START", "OPTIMIZER_END")
        result = apply(*args, **kwargs)
        self._enter_phase(None, None)
        return result


def batches_for(backend: str) -> type[Batches]:
    known = {"jax": _JaxBatches, "tensorflow": _TensorFlowBatches, "torch": _TorchBatches}
    return known.get(backend, Batches)
