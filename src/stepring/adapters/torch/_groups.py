"""Names the process groups, and records the rank's layout as it comes to light."""

import gc
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from stepring.adapters._patches import Patches
from stepring.adapters.torch._layout import Axis, Layout, axis_of, name_in
from stepring.recording import Around, Collectives, Group, after_import

_HOST_BACKENDS = ("gloo", "mpi")  # whose wait returns when the transfer is done
_LONGEST_NAME = 8000  # bytes, within an attribute's limit

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_common"
# Module, class, the method that completes an instance, and the use of each group that it then has.
_USERS: tuple[tuple[str, str, str, dict[str, str]], ...] = (
    ("torch.distributed.device_mesh", "DeviceMesh", "__init__", {}),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "__init__",
     {"process_group": "dp"}),
    (_FSDP2, "FSDPMeshInfo", "__post_init__", {"shard_process_group": "dp_shard"}),
    (_FSDP2, "DDPMeshInfo", "__post_init__", {"replicate_process_group": "dp_replicate"}),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "__init__",
     {"process_group": "dp_shard", "_inter_node_pg": "dp_replicate"}),
    ("torch.distributed.pipelining.stage", "_PipelineStageBase", "__init__", {"group": "pp"}),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "__init__",
     {"data_parallel_group": "dp", "seq_parallel_group": "cp"}),
    ("deepspeed.runtime.pipe.topology", "PipelineParallelGrid", "__init__",
     {"pp_proc_group": "pp", "dp_proc_group": "dp", "slice_proc_group": "tp"}),
)  # fmt: skip


class Groups:
    """Those of one world. It holds none of them, as a group's threads last while it does."""

    def __init__(self, collectives: Collectives, on_ddp: Callable[[Any], None]) -> None:
        self._collectives, self._on_ddp = collectives, on_ddp
        self._c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
        self._uses: dict[type, dict[str, str]] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}
        self.forget_world()

    def forget_world(self) -> None:
        self._layout = Layout()
        self._watched.clear()
        self.forget_record()

    def forget_record(self) -> None:
        self._recorded: dict[str, Axis] = {}
        self._collectives.forget_groups()

    def attach(self, *, late: bool) -> None:
        """`late`: the program may have made its mesh and wrapped its model already."""
        for user in _USERS:
            after_import(user[0], partial(self._watch, *user))
        if late:
            for each in gc.get_referrers(*_with_subclasses(list(self._uses))):
                if issubclass(type(each), tuple(self._uses)):
                    self._learn(each)

    def _watch(self, module: str, name: str, method: str, uses: dict[str, str]) -> None:
        def made(user: object, /, *args: object, **kwargs: object) -> Around:
            _, error = yield None
            if error is None:
                self._learn(user)

        kind = getattr(sys.modules[module], name)
        self._uses[kind] = uses
        Patches().wrap(kind, method, made)

    def _learn(self, user: Any) -> None:
        if not self._c10d.is_initialized():
            return
        known = vars(user)
        for kind in type(user).__mro__:
            for attribute, use in self._uses.get(kind, {}).items():
                # To a pipeline, no group means the world.
                group = known.get(attribute) or (use == "pp" and self._c10d._get_default_group())
                self._layout.add_use(self._ranks(group), use)
        if "reducer" in known:
            self._on_ddp(user)
        if "_dim_group_names" in known:
            self._learn_mesh(user)
        self._collectives.forget_groups()

    def _learn_mesh(self, mesh: Any) -> None:
        """Its other groups bear their names, but one that spans the world is the default group."""
        own = getattr(getattr(mesh, "_root_mesh", None) or mesh, "_pg_registry", {})
        for name, key in zip(mesh.mesh_dim_names or (), mesh._dim_group_names, strict=False):
            # An earlier world's groups had the same keys.
            self._layout.add_name(self._ranks(own.get(key) or self._resolve(key)), name)

    def describe(self, given: Any) -> Group | None:
        """For a group or its name. None if it has one member, or is not of this world."""
        group = self._resolve(given)
        ranks = self._ranks(group)
        if len(ranks) < 2:
            return None
        self._watched[id(group)] = weakref.ref(group, self._collectives.forget_groups)
        axes, axis = self._update_layout(), axis_of(ranks)
        if len(ranks) == self._c10d.get_world_size():
            name = "world"
        else:
            name = next((name for name in axes if axes[name] == axis), "")
            name = name or ",".join(map(str, sorted(ranks)))
        if len(name) > _LONGEST_NAME:  # cut short, it would name another group
            name = f"{len(ranks)} ranks from {min(ranks)}"
        backends = self._c10d.get_backend_config(group).split(",")
        return Group(name, ranks, not any(f"cpu:{each}" in backends for each in _HOST_BACKENDS))

    def _update_layout(self) -> dict[str, Axis]:
        if self._collectives.program_gives_layout:
            return {}
        for group, ranks in list(self._c10d._world.pg_group_ranks.items()):
            if name := name_in(getattr(group, "group_desc", "")):
                self._layout.add_name(list(ranks), name)
        axes, rank = self._layout.axes(self._c10d.get_world_size()), self._c10d.get_rank()
        if axes != self._recorded:
            self._recorded = axes
            self._collectives.forget_groups()
            self._collectives.record_layout(
                {name: rank // axis.stride % axis.size for name, axis in axes.items()}
            )
        return axes

    def _resolve(self, group: Any) -> Any:
        if not isinstance(group, str):
            return group
        names = list(self._c10d._world.pg_names.items())
        return next((each for each, name in names if name == group), None)

    def _ranks(self, group: Any) -> list[int]:
        """Its members' world ranks, by their ranks in it."""
        if not isinstance(group, self._c10d.ProcessGroup):
            return []
        ranks = self._c10d._world.pg_group_ranks.get(group, {})
        return sorted(ranks, key=ranks.get)


def _with_subclasses(kinds: list[type]) -> list[type]:
    for kind in kinds:
        kinds.extend(set(type.__subclasses__(kind)).difference(kinds))
    return kinds
