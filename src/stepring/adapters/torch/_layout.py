"""Works out a rank's place on each axis of parallelism, from its own process groups alone.

An axis is a group whose ranks are evenly spaced. If the spacings of some axes fit together like the
digits of a number, and reach the world's size, then every rank finds the same axes, and no two find
the same coordinates. Otherwise there is no layout.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MEGATRON = {
    "DATA_PARALLEL_GROUP": "dp",
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "CONTEXT_PARALLEL_GROUP": "cp",
}
_DATA_PARALLEL = {"batch", "data", "data_parallel", "ddp", "fsdp", "replica", "replicate", "shard"}
_PIPELINE = {"pipe", "pipeline", "pipeline_parallel", "stage"}


class Axis(NamedTuple):
    stride: int
    size: int


def axis_of(ranks: Sequence[int]) -> Axis | None:
    ordered = sorted(ranks)
    if len(ordered) < 2:
        return None
    first, stride, size = ordered[0], ordered[1] - ordered[0], len(ordered)
    aligned = first // stride % size == 0
    even = ordered == list(range(first, first + stride * size, stride))
    return Axis(stride, size) if aligned and even else None


def name_in(description: str) -> str | None:
    """The axis that a group's description names."""
    if description.startswith("mesh_") and description != "mesh_default":
        return description.removeprefix("mesh_")
    return _MEGATRON.get(description)


class Layout:
    def __init__(self) -> None:
        self._names: dict[Axis, list[str]] = {}  # what the program calls it, oldest first
        self._uses: dict[Axis, str] = {}  # what runs on it, which counts for more

    def add_name(self, ranks: Sequence[int], name: str) -> None:
        if (axis := axis_of(ranks)) is not None:
            known = self._names.setdefault(axis, [])
            if name not in known:
                known.append(name)

    def add_use(self, ranks: Sequence[int], use: str) -> None:
        if (axis := axis_of(ranks)) is not None:
            self._names.setdefault(axis, [])
            self._uses.setdefault(axis, use)

    def axes(self, world_size: int) -> dict[str, Axis]:
        """The finest division of the world, but never one that hides a pipeline."""
        best: dict[str, Axis] = {}
        for axes in self._divisions(1, world_size):
            named = {self._name(axis): axis for axis in reversed(axes)}
            if len(named) < len(axes):  # as for sharding within replicas
                named = {self._name(axis, exact=True): axis for axis in reversed(axes)}
            if len(named) == len(axes) and self._merit(named) > self._merit(best):
                best = named
        hidden = "pp" not in best and any(self._name(axis) == "pp" for axis in self._names)
        return {} if hidden else best

    def _divisions(self, stride: int, world_size: int) -> Iterator[tuple[Axis, ...]]:
        if stride == world_size:
            yield ()
        for axis in sorted(self._names):
            if axis.stride == stride:
                for rest in self._divisions(stride * axis.size, world_size):
                    yield axis, *rest

    def _merit(self, axes: dict[str, Axis]) -> tuple[bool, int, int]:
        return "pp" in axes, len(axes), sum(axis in self._uses for axis in axes.values())

    def _name(self, axis: Axis, *, exact: bool = False) -> str:
        """The pipeline's is `pp`, and a data-parallel one's begins with `dp`."""
        names, use = self._names[axis], self._uses.get(axis)
        usual = ["pp" if each.lower() in _PIPELINE else each for each in names]
        usual = ["dp" if each.lower() in _DATA_PARALLEL else each for each in usual]
        if use is None:
            name = usual[0] if "pp" not in usual else "pp"
            return f"dp_{names[0]}" if exact and name == "dp" != names[0] else name
        if not use.startswith("dp"):
            return use
        if "cp" in names:  # its ranks share a batch, even if FSDP shards over them
            return "cp"
        return use if exact else next((each for each in usual if each.startswith("dp")), "dp")
