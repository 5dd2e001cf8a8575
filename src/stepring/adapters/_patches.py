"""Wraps a framework's own methods, for the moments that no callback hook marks."""

from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType

from stepring._warn import warn_once
from stepring.recording import Method, around, on_error


def _unwrapped(method: Method) -> Method:
    """Pickles name this, so it stays here."""
    return method


class Patches:
    """A callback's patches change instances and never classes, so other Trainers are untouched."""

    def __init__(self) -> None:
        self.missing: list[str] = []
        self._made: list[tuple[object, str, object, object]] = []

    def wrap(self, root: object, path: str, hook: Method, *, tries: int = 1) -> bool:
        """Put `hook` `around` the calls of `root.<path>`, and say whether it now is."""
        return self._replace(root, path, partial(around, tries=tries), hook)

    def watch(self, root: object, path: str, hook: Callable[[BaseException], object]) -> bool:
        """Show `hook` what `root.<path>` raises."""
        return self._replace(root, path, on_error, hook)

    def _replace(self, root: object, path: str, wrap: Method, hook: Method) -> bool:
        *parents, name = path.split(".")
        owner = reduce(lambda parent, child: getattr(parent, child, None), parents, root)
        original = getattr(owner, name, None)
        if original is None or not hasattr(owner, "__dict__"):
            self.missing.append(path)
            return False
        wrapper = wrap(original, hook)
        if not isinstance(owner, type | ModuleType):  # it copies and pickles as what it wraps
            wrapper._reduced = _unwrapped, (original,)
        self.put(owner, name, wrapper)
        return True

    def put(self, owner: object, name: str, value: object) -> None:
        self._made.append((owner, name, value, vars(owner).get(name)))
        _set(owner, name, value)

    def warn_of_missing(self, topic: str, framework: str, consequence: str) -> None:
        if self.missing:
            warn_once(
                topic,
                f"this version of {framework} has no {', '.join(self.missing)}, so {consequence}."
                " Training is not affected.",
            )

    def undo(self) -> None:
        for owner, name, ours, earlier in reversed(self._made):
            if vars(owner).get(name) is ours:  # else somebody has wrapped ours, and theirs stays
                _set(owner, name, earlier)
        self._made, self.missing = [], []


def _set(owner: object, name: str, value: object) -> None:
    """Past an instance's own `__setattr__`. None deletes."""
    if isinstance(owner, type):
        delattr(owner, name) if value is None else setattr(owner, name, value)
    elif value is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
