"""What is known of each module that a loop calls, and of the optimizers that update them."""

import sys
import weakref
from functools import partial
from typing import Any

from stepring.recording import ModelBase, ModelsBase

_SPARE = 4096  # entries for modules that may be gone


class Model(ModelBase):
    """A module with parameters. Losses, metrics and transforms are modules too, but have none."""

    __slots__ = ("helps", "module", "owners")

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.owners: frozenset[int] | None = None  # its optimizers' ids, once asked for
        self.helps = 0  # its calls with no gradient that led up to a batch, as a teacher's do

    def parameters(self) -> list[Any]:
        module = self.module()
        try:
            return [] if module is None else list(module.parameters())
        except (TypeError, AttributeError):  # the program gave the name another meaning
            return []

    def look(self) -> bool:
        """Whether it has parameters. Looking is slow, so the answers are kept."""
        parameters = self.parameters()
        self.trainable = any(getattr(each, "requires_grad", False) for each in parameters)
        return bool(parameters)

    def is_training(self) -> bool:
        return bool(getattr(self.module(), "training", False))


class Models(ModelsBase):
    def __init__(self) -> None:
        # By id. It is counted at each batch, for which a WeakValueDictionary is too slow.
        self.optimizers: dict[int, weakref.ref[Any]] = {}
        self._known: dict[int, tuple[weakref.ref[Any], Model | None]] = {}
        self._most = _SPARE
        self._owners: dict[int, set[int]] | None = None  # by the id of a parameter

    def _add(self, module: Any) -> Model | None:
        if len(self._known) > self._most:
            self._known = {k: each for k, each in self._known.items() if each[0]() is not None}
            self._most = 2 * len(self._known) + _SPARE
        model = Model(module)
        known = self._known[id(module)] = (model.module, model if model.look() else None)
        return known[1]

    def add_optimizer(self, optimizer: object) -> None:
        key = id(optimizer)
        self.optimizers[key] = weakref.ref(optimizer, partial(self.optimizers.pop, key))
        self._owners = None
        for model in [model for _, model in list(self._known.values()) if model is not None]:
            model.owners = None

    def are_on_host(self) -> bool:
        """Whether nothing that has been seen is on a device."""
        if sys.modules["torch"].cuda.is_initialized():  # weights may be offloaded between uses
            return False
        models = [model for _, model in list(self._known.values()) if model is not None]
        weights = [each for model in models for each in model.parameters()[:1]]
        for optimizer in list(self.optimizers.values()):
            weights += [each for group in _groups(optimizer) for each in group["params"][:1]]
        return bool(weights) and all(getattr(each, "is_cpu", False) for each in weights)

    def owners(self, model: Model) -> frozenset[int]:
        """The optimizers that its gradients reach."""
        if model.owners is None:
            table = self._owners = self._owners or self._find_owners()
            found = (key for each in model.parameters() for key in table.get(id(each), ()))
            model.owners = frozenset(found)
        return model.owners

    def _find_owners(self) -> dict[int, set[int]]:
        table: dict[int, set[int]] = {}
        for key, optimizer in list(self.optimizers.items()):
            for group in _groups(optimizer):
                for parameter in group["params"]:
                    table.setdefault(id(parameter), set()).add(key)
        return table


def _groups(optimizer: weakref.ref[Any]) -> Any:
    return getattr(optimizer(), "__dict__", {}).get("param_groups", ())
