"""What a call's input says of its purpose. Only a plain tensor is looked at, and never its data."""

import sys
from itertools import islice
from typing import Any

UNKNOWN, ONE_EXAMPLE = 0, 1
_MOST_ITEMS, _MOST_DEPTH = 8, 3


def size_of(inputs: object) -> int:
    """The first tensor's number of elements, if it is a batch of several examples."""
    if (tensor := _first_tensor(inputs)) is None:
        return UNKNOWN
    return tensor.numel() if tensor.dim() > 1 and tensor.size(0) > 1 else ONE_EXAMPLE


def is_later_slice(inputs: object) -> bool:
    """Whether the first tensor is cut from another, and not from its first row."""
    tensor = _first_tensor(inputs)
    if tensor is None or tensor._base is None or not tensor.dim():
        return False
    return bool(tensor.storage_offset() - tensor._base.storage_offset() >= tensor.stride(0) > 0)


def _first_tensor(value: Any, depth: int = _MOST_DEPTH) -> Any:
    torch, kind = sys.modules["torch"], type(value)
    if kind is torch.Tensor:
        plain = value.layout is torch.strided and not value.is_nested
        return value if plain and not torch._C._get_tracing_state() else None  # a trace would warn
    if depth and kind in (tuple, list, dict):
        for each in islice(value.values() if kind is dict else value, _MOST_ITEMS):
            if (found := _first_tensor(each, depth - 1)) is not None:
                return found
    return None
