"""The peak speed of known GPUs: dense BF16, without the sparsity that data sheets assume."""

import re

# In TFLOP/s, by words of the device's name. The first that fits counts.
_PEAKS = (
    ("GB[23]00", 2500),
    ("B200", 2250),
    ("H100 NVL", 835),
    ("H100 PCIe", 756),
    ("H100 (80GB HBM3|SXM.?)", 989),
    ("H200(?! NVL)", 989),
    ("A100", 312),
    ("L40S", 362),
    ("L4", 121),
    ("MI355X", 2500),
    ("MI3(00|25)X", 1300),
    ("MI250X(?! MI250)", 191.5),  # for each die, which is a device
)
_PART_OF_ONE = re.compile(r"\b(MIG|GRID|VF)\b|\b\d+[ABCQ]$")


def peak_flops_of(model: str) -> float | None:
    """None for an unknown device, and for a slice of one."""
    name = " ".join(re.findall(r"[A-Za-z0-9]+", model))
    if _PART_OF_ONE.search(name):
        return None
    found = (peak for words, peak in _PEAKS if re.search(rf"\b{words}\b", name, re.IGNORECASE))
    return next((peak * 1e12 for peak in found), None)
