"""Wraps methods of a framework's own objects, for the moments that no callback hook marks."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from stepring.recording._warn import warn_once

__all__ = ["Method", "Patches"]

Method = Callable[..., Any]


class _Patch(partial[Any]):
    """A wrapper that copies and pickles as the method that it wraps."""

    def __reduce__(self) -> tuple[Method, tuple[Any, ...]]:
        return _unwrapped, self.args


def _unwrapped(method: Method) -> Method:
    return method


class Patches:
    """Changes instances and never classes, so other Trainers are untouched."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        self._made: list[tuple[dict[str, Any], str, _Patch, Method | None]] = []

    def wrap(self, root: object, path: str, wrapper: Method) -> bool:
        """Have `root.<path>(...)` call `wrapper(original, ...)`, and say whether it now does."""
        *parents, name = path.split(".")
        try:
            owner = reduce(getattr, parents, root)
            patch, attributes = _Patch(wrapper, getattr(owner, name)), vars(owner)
        except Exception:
            self.missing.append(path)
            return False
        self._made.append((attributes, name, patch, attributes.get(name)))
        attributes[name] = patch
        return True

    def warn_of_missing(self, topic: str, framework: str, consequence: str) -> None:
        if self.missing:
            warn_once(
                topic,
                f"this version of {framework} has no {', '.join(self.missing)}, so {consequence}."
                " Training is not affected.",
            )

    def undo(self) -> None:
        while self._made:
            attributes, name, patch, earlier = self._made.pop()
            if attributes.get(name) is not patch:
                continue  # somebody has wrapped ours, and theirs must stay
            if earlier is None:
                del attributes[name]
            else:
                attributes[name] = earlier
