"""Records the collectives of torch.distributed, by wrapping its lowest Python-level entry points.

Those are the methods of ProcessGroup and Work, and the function inside each functional collective's
operator. Whatever a program has imported by name leads to them, and torch.compile traces neither.
"""

import functools
import inspect
import sys
from typing import Any

from stepring.adapters._patches import Patches
from stepring.adapters.torch import _pipeline
from stepring.adapters.torch._ddp import Ddp
from stepring.adapters.torch._groups import Groups
from stepring.recording import (
    Around,
    Collective,
    Collectives,
    Group,
    absorb,
    after_import,
    current_options,
    current_recorder,
    guarded,
)

# For each op, ProcessGroup's methods and the position of their input. No version has them all.
_METHODS = {
    "all_reduce": (1, "allreduce allreduce_coalesced"),
    "all_gather": (2, "allgather allgather_coalesced _allgather_base all_gather_single"
                      " allgather_into_tensor_coalesced all_gather_single_coalesced"),
    "reduce_scatter": (2, "reduce_scatter _reduce_scatter_base reduce_scatter_single"
                          " reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced"),
    "all_to_all": (2, "alltoall alltoall_base all_to_all_single"),
    "broadcast": (1, "broadcast"),
    "reduce": (1, "reduce"),
    "gather": (2, "gather"),
    "scatter": (1, "scatter"),  # its output: only the root has input
    "barrier": (-1, "barrier"),
}  # fmt: skip
_OPERATORS = {
    "all_reduce": "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
    "all_gather": "all_gather_into_tensor all_gather_into_tensor_out"
                  " all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_out"
                      " reduce_scatter_tensor_coalesced",
    "all_to_all": "all_to_all_single",
    "broadcast": "broadcast broadcast_",
    None: "wait_tensor",
}  # fmt: skip


def record_collectives() -> None:
    """Record to the open recorder, from when there is a process group. It cannot raise."""
    after_import("torch", _follow_recorder)


def _follow_recorder() -> None:
    if sys.modules["torch"].distributed.is_available():
        _hooks().follow_recorder()


class _Hooks:
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        self._c10d = self._torch.distributed.distributed_c10d
        self._collectives: Collectives | None = None
        self._tried = False
        if not Patches().wrap(self._c10d, "_update_default_pg", self._change_world):
            raise LookupError("it has no _update_default_pg")

    def follow_recorder(self, *, late: bool = True) -> None:
        recorder = current_recorder()
        if recorder is not None and not _is_on():
            recorder = None
        if recorder is not None and not self._tried and self._c10d.is_initialized():
            self._tried = True
            self._install(late=late)
        if self._collectives is not None and self._collectives.tracer is not recorder:
            self._collectives.record_to(recorder)
            self._groups.forget_record()

    def _change_world(self) -> Around:
        yield None
        if self._collectives is not None:
            self._groups.forget_world()
        after_import("torch", functools.partial(self.follow_recorder, late=False))

    def _install(self, *, late: bool) -> None:
        """All the wrappers or none: a call whose wait is not seen would say that nobody waits."""
        torch, patches = self._torch, Patches()
        subclasses = torch._subclasses
        collectives = Collectives(
            guarded(self._describe),
            absorb,
            plain=(torch.Tensor, torch.nn.Parameter),
            traced=(subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor),
            in_mode=(torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled),
            storage_of=torch._C._storage_address,
        )
        ddp = Ddp(collectives)
        self._groups = Groups(collectives, ddp.add)
        try:
            self._wrap_methods(collectives, patches)
            self._wrap_operators(collectives, patches)
            ddp.hook_broadcasts(patches)
        except BaseException:
            patches.undo()
            raise
        self._collectives = collectives
        self._groups.attach(late=late)
        _pipeline.attach()

    def _describe(self, group: object) -> Group | None:
        return self._groups.describe(group)

    def _wrap_methods(self, collectives: Collectives, patches: Patches) -> None:
        def wrap(owner: type, name: str, op: str | None, **more: Any) -> None:
            wrapper = Collective(collectives, getattr(owner, name), op, **more)
            patches.put(owner, name, wrapper.as_method())

        group = self._c10d.ProcessGroup
        wrap(self._c10d.Work, "wait", None)
        for op, (data, names) in _METHODS.items():
            for name in filter(vars(group).__contains__, names.split()):
                wrap(group, name, op, data=data)
        for name, op, peer in (
            ("send", "send", 2),
            ("recv", "recv", 2),
            ("recv_anysource", "recv", -1),
        ):
            caller = inspect.unwrap(getattr(self._c10d, op)).__code__
            wrap(group, name, op, data=1, peer=peer, blocking_caller=caller)
        wrap(group, "monitored_barrier", "barrier", blocks=True)

    def _wrap_operators(self, collectives: Collectives, patches: Patches) -> None:
        """Eager code calls an operator's packet, and compiled code its one overload."""
        built_ins = self._torch.jit._builtins._get_builtin_table()  # TorchScript's, by identity
        for op, names in _OPERATORS.items():
            for name in names.split():
                if (packet := getattr(self._torch.ops._c10d_functional, name, None)) is None:
                    continue
                arguments = [each.name for each in packet.default._schema.arguments]
                group = 0 if op is None else arguments.index("group_name")
                for each in (packet, packet.default):
                    wrapper = Collective(collectives, each._op, op, group=group, data=0)
                    patches.put(each, "_op", wrapper)
                built_ins[id(packet._op)] = packet._qualified_op_name


def _is_on() -> bool:
    options = current_options()
    return options.collectives and not options.disabled


_hooks = functools.cache(_Hooks)
