"""The counters of EFA and InfiniBand ports, from sysfs."""

import os
from pathlib import Path

from stepring.devices._kernel_files import read_start
from stepring.devices._source import Device, Reading, Source, Warn, local_device
from stepring.model import LINK_COUNTERS

MAX_PORTS = 64
_IN_WORDS = ("port_xmit_data", "port_rcv_data")  # of four bytes
_BLANK = 2**64 - 1

_Files = dict[str, tuple[str, int]]  # a metric's path and scale


def open_links(warn: Warn, _root: str = "/sys/class/infiniband") -> "Links | None":
    ports: dict[Device, _Files] = {}
    for port in sorted(Path(_root).glob("*/ports/*")):
        card = port.parent.parent
        platform = "efa" if _is_efa(card, port) else "infiniband"
        files = {
            f"{platform}_{counter}": (str(path), 4 if counter in _IN_WORDS else 1)
            for counter in LINK_COUNTERS[platform]
            for path in (port / "hw_counters" / counter, port / "counters" / counter)
            if os.access(path, os.R_OK)
        }
        if not files:
            continue
        if len(ports) == MAX_PORTS:
            warn(f"this host has over {MAX_PORTS} RDMA ports; the rest are not sampled")
            break
        ports[local_device("link", platform=platform, device=card.name, port=port.name)] = files
    return Links(ports) if ports else None


def _is_efa(card: Path, port: Path) -> bool:
    # udev renames cards after their slot, and a container may not show the driver.
    return (
        card.name.startswith("efa")
        or os.path.basename(os.path.realpath(card / "device" / "driver")) == "efa"
        or os.path.exists(port / "hw_counters" / "rdma_read_wr_err")
    )


class Links(Source):
    def __init__(self, ports: dict[Device, _Files]) -> None:
        self._ports = ports

    def read(self) -> list[Reading]:
        readings = []
        for device, files in self._ports.items():
            values = {}
            for name, (path, scale) in files.items():
                try:
                    count = int(read_start(path))
                except (OSError, ValueError):  # the card is gone, or says "N/A"
                    continue
                if 0 <= count < _BLANK:
                    values[name] = float(count * scale)
            if values:
                readings.append(Reading(device, values))
        return readings
