"""What every source of device readings gives to the sampler."""

import os
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Protocol

from stepring.model import Metric

Warn = Callable[[str], None]


class Device(NamedTuple):
    kind: Literal["gpu", "link", "rank"]
    labels: tuple[tuple[str, str], ...]


class Reading(NamedTuple):
    device: Device
    values: dict[str, float]  # finite; what is absent is left out; counters are raw totals


class Rank(NamedTuple):
    rank: int
    pid: int
    about: Mapping[str, str]


class Source(Protocol):
    units: Mapping[str, Metric] = {}  # of the fields that `describe` does not know
    sooner: float | None = None  # the seconds until it wants its next turn, if under the interval
    outlives_ranks: bool = False  # it is read once more when they are gone, and has its own totals

    def read(self) -> list[Reading]:
        """May block, or raise. Either is a gap, and the next call tries again."""

    def read_all(self) -> list[Reading]:
        """The last reading, which leaves nothing to a later turn."""
        return self.read()

    def close(self) -> None:
        return


def local_device(kind: Literal["gpu", "link", "rank"], **labels: str) -> Device:
    labels["hostname"] = labels.get("hostname") or os.uname().nodename
    return Device(kind, tuple(labels.items()))


def rank_device(rank: int) -> Device:
    return local_device("rank", platform="host", rank=str(rank))


def gpu_device(platform: str, index: str, uuid: str, model: str, host: str = "") -> Device:
    labels = {"gpu_index": index, "gpu_uuid": uuid, "gpu_model_name": model, "hostname": host}
    return local_device("gpu", platform=platform, **labels)
