"""Tells a model from the losses, metrics and transforms that are PyTorch modules too."""

import weakref
from typing import Any

_MOST_REMEMBERED = 4096


class Modules:
    def __init__(self) -> None:
        self._trainable: dict[int, tuple[weakref.ref[Any], bool]] = {}

    def is_trainable(self, module: Any) -> bool:
        """Asking is slow, so it is remembered."""
        known = self._trainable.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._trainable) > _MOST_REMEMBERED:
                self._trainable.clear()
            try:
                answer = any(each.requires_grad for each in module.parameters())
            except (TypeError, AttributeError):  # the program gave the name another meaning
                answer = False
            known = self._trainable[id(module)] = (weakref.ref(module), answer)
        return known[1]
