"""Passes on what NVML has seen to the DCGM source, which a hung driver must not stop."""

import threading
import time
from collections.abc import Mapping

from stepring.devices._source import Reading

TIMEOUT_S = 10.0  # a driver that is not in persistence mode takes seconds to start


class JobGpus:
    def __init__(self) -> None:
        self._gpus: dict[str, Reading] = {}
        self._answered = threading.Event()
        self._deadline = time.monotonic() + TIMEOUT_S

    def update(self, readings: list[Reading]) -> None:
        """For NVML's thread."""
        for device, values in readings:
            uuid = dict(device.labels)["gpu_uuid"]
            before = self._gpus[uuid].values if uuid in self._gpus else {}
            if not values.keys() <= before.keys():
                self._gpus = self._gpus | {uuid: Reading(device, before | values)}
        self._answered.set()

    def seen(self) -> Mapping[str, Reading]:
        """By UUID, with each field that NVML has given. It is replaced, and never changed."""
        self._answered.wait(self._deadline - time.monotonic())
        return self._gpus
