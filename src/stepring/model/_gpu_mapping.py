"""Which of its host's GPUs a rank uses."""

import re
from collections.abc import Mapping, Sequence

_INDEX = re.compile(r"\+?[0-9]{1,9}")  # CUDA reads a number as C does, up to the first non-digit


def gpus_of(about: Mapping[str, str], gpus: Sequence[Mapping[str, str]]) -> list[str]:
    """The UUIDs, from the rank's attributes and the GPUs' labels. Empty if it cannot be told."""
    if len({gpu.get("platform") for gpu in gpus}) > 1:
        gpus = [gpu for gpu in gpus if gpu.get("platform") == about.get("stepring.accelerator")]
    device = about.get("stepring.device")
    place = _index(about.get("stepring.local_rank", "") if device is None else device)
    if device is not None and place is None:
        return []
    listed = about.get("stepring.visible_devices")
    numbered = _numbered(gpus)
    if listed is None:
        if place is None:
            return [gpus[0]["gpu_uuid"]] if len(gpus) == 1 else []
        visible = [numbered.get(place)]
    else:
        visible = _visible(listed, numbered, [gpu["gpu_uuid"] for gpu in gpus])
        alone = place is None and about.get("stepring.world_size", "1") == "1"
        if place is not None and place < len(visible):
            visible = [visible[place]]
        elif device is not None or (len(visible) > 1 and not alone):
            return []
    return list(dict.fromkeys(uuid for uuid in visible if uuid))


def _index(text: str) -> int | None:
    found = _INDEX.match(text)
    return int(found[0]) if found else None


def _numbered(gpus: Sequence[Mapping[str, str]]) -> dict[int, str | None]:
    # CUDA numbers the fastest model first and NVML goes by bus, so they agree only on like GPUs.
    models = {gpu.get("gpu_model_name") for gpu in gpus if gpu.get("platform") == "nvidia"}
    numbered: dict[int, str | None] = {}
    for gpu in gpus:
        index = _index(gpu.get("gpu_index", ""))
        if index is not None:
            numbered[index] = None if len(models) > 1 or index in numbered else gpu["gpu_uuid"]
    return numbered


def _visible(listed: str, numbered: dict[int, str | None], uuids: list[str]) -> list[str | None]:
    """The devices as the rank counts them. One that gave no readings keeps its place, as None."""
    entries = [entry.strip() for entry in listed.split(",")]
    by_uuid = entries[0].startswith(("GPU-", "MIG-"))
    visible: list[str | None] = []
    named: set[int | str] = set()
    for entry in entries:
        device: int | str
        if not by_uuid:
            index = _index(entry)
            if index is None:
                break
            device, uuid = index, numbered.get(index)
        elif entry.startswith("MIG-") and not entry.startswith("MIG-GPU-"):
            # An instance's own UUID does not name its GPU.
            device, uuid = entry, uuids[0] if len(uuids) == 1 else None
        else:
            prefix = entry.removeprefix("MIG-").partition("/")[0].lower()
            matches = [each for each in uuids if each.lower().startswith(prefix)]
            if not prefix.startswith("gpu-") or len(matches) > 1:
                break
            uuid = matches[0] if matches else None
            device = entry if entry.startswith("MIG-") else uuid or prefix
        if device in named:
            return []  # CUDA shows no device at all for a list that repeats one
        named.add(device)
        visible.append(uuid)
    return visible
