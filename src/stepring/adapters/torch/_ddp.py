"""Records the collectives of DistributedDataParallel, which it issues and waits for in C++."""

import sys
import weakref
from functools import partial
from typing import Any

from stepring.adapters._patches import Patches
from stepring.recording import Around, Collectives, Transfer, guarded


class Ddp:
    """The reduction of gradients is one `all_reduce`: the part that the backward pass did not hide.

    Autograd runs its callbacks in order, once all gradients are computed. DDP waits in one that it
    queues late, so one that is queued first marks the start of the wait.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._torch: Any = sys.modules["torch"]
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._patches: Patches | None = None
        self._on_gradients, self._on_reduced = guarded(self._begin), guarded(_end)
        self._on_backward = guarded(self._queue)

    def hook_broadcasts(self, patches: Patches) -> None:
        for name, op in (
            ("_broadcast_coalesced", "broadcast"),
            ("_verify_params_across_processes", "all_gather"),
        ):
            patches.wrap(self._torch.distributed, name, partial(self._blocking, op))

    def add(self, model: Any) -> None:
        self._models[id(model)] = model
        if self._patches is None:
            self._patches = Patches()
            self._patches.wrap(self._torch.autograd, "_engine_run_backward", self._backward)
            self._patches.warn_of_missing("ddp", "PyTorch", "DDP's reductions are not recorded")

    def _blocking(self, op: str, group: Any = None, tensors: Any = (), /, *rest: object) -> Around:
        on_device = len(tensors) > 0 and not tensors[0].is_cpu
        if (transfer := self._collectives.begin(op, group, on_device)) is not None:
            _, error = yield None
            transfer.end(error)

    def _backward(self, roots: Any, /, *args: object, **kwargs: object) -> Around:
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")  # it would trace our hook
        if (
            self._collectives.tracer is None
            or not kwargs.get("accumulate_grad")
            or self._torch._C._current_graph_task_id() != -1  # a checkpoint's, inside another
            or getattr(compiler, "compiled_autograd_enabled", False)
        ):
            return
        groups = {
            id(model.process_group): (model, _count(model))
            for model in list(self._models.values())
            if model.require_backward_grad_sync
        }
        nodes = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
        if groups and nodes:
            transfers: list[Transfer] = []
            callback = partial(self._on_gradients, list(groups.values()), transfers)
            hook = nodes[0].register_prehook(partial(self._on_backward, callback))
            _, error = yield None
            hook.remove()
            _end(transfers, error)

    def _queue(self, callback: object, gradients: object = None) -> None:
        self._torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _begin(self, models: list[tuple[Any, int | None]], transfers: list[Transfer]) -> None:
        for model, before in models:
            if before is None or _count(model) != before:  # else this pass was not through it
                on_device = model.device_type != "cpu"
                if transfer := self._collectives.begin(
                    "all_reduce", model.process_group, on_device
                ):
                    transfers.append(transfer)
        self._queue(partial(self._on_reduced, transfers))  # on this thread, which a device's is not


def _end(transfers: list[Transfer], error: BaseException | None = None) -> None:
    while transfers:
        transfers.pop().end(error)


def _count(model: Any) -> int | None:
    """How many collectives its group has issued, if the back end counts them."""
    try:
        return int(model.process_group._get_sequence_number_for_group())
    except RuntimeError:
        return None
