"""Runs a function once a module has been imported, without ever importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stepring._warn import warn_once
from stepring.recording._exceptions import is_asynchronous

_waiting: dict[str, list[Callable[[], None]]] = {}


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` now if module `name` is imported, else right after it is. It cannot raise."""
    if sys.modules.get(name) is not None:  # None is how a program forbids an import
        _run(name, action)
        return
    if action not in _waiting.setdefault(name, []):
        _waiting[name].append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _run(name: str, action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        if is_asynchronous(error):
            raise
        warn_once(name, f"cannot work with this version of {name}, and training goes on: {error!r}")


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # another such finder may ask this one in its turn

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in _waiting.pop(self._spec.name, []):
            _run(self._spec.name, action)


_FINDER = _Finder()
