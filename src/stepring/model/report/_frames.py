"""Tells a program's own frames from those of Python and its packages, and what a stack shows."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_INSTALLED = re.compile(r"(site|dist)-packages/")
_NOT_OWN = re.compile(
    r"\.\.\.$|python3\.\d+t?/|<(?!string>|stdin>|ipython-input)|(.*/)?torchinductor_"
    r"|(.*/)?(_stepring_boot/|stepring/(adapters|recording|hyperpod|_\w+\.py))"
    r"|(.*/)?bin/(torchrun|stepring|accelerate|deepspeed|pytest):"
)
_FRAMEWORK = re.compile(
    r"(site|dist)-packages/(torch\w*|\w*lightning\w*|transformers|accelerate|deepspeed|keras"
    r"|tensorflow|jax\w*|flax|ray|triton|numpy|tqdm|stepring)/"
)
_RUNS_LOOP = re.compile(r"(site|dist)-packages/(\w*lightning/|transformers/trainer|keras/)")
_NAMELESS = re.compile(r" <(genexpr|listcomp|dictcomp|setcomp|lambda)>$")
_AWAITED = {
    "a queue": re.compile(r"python3\.\d+t?/(\w+/)?queues?\.py:"),
    "a future": re.compile(r"python3\.\d+t?/(concurrent/futures/\w+|multiprocessing/pool)\.py:"),
    "a pipe": re.compile(r"python3\.\d+t?/multiprocessing/connection\.py:"),
    "a lock": re.compile(
        r"python3\.\d+t?/(threading|multiprocessing/synchronize)\.py:\d+"
        r" (wait|acquire|join|__enter__|_wait_for_tstate_lock)$"
    ),
}
_AWAITS_WORK = re.compile(
    r"(site|dist)-packages/(torch/distributed/(?!checkpoint)|horovod/|jax/_src/(array|api)\.py"
    r"|torch/(cuda|xpu|mps|accelerator)/.* synchronize$|tensorflow/.* _numpy$)"
)


class Place(NamedTuple):
    """The function that has most of some samples, and its commonest stack."""

    stack: tuple[str, ...]
    frame: str
    share: float

    @property
    def function(self) -> str:
        return self.frame.rpartition(" ")[2]

    @property
    def in_framework(self) -> bool:
        return bool(_FRAMEWORK.match(self.frame))

    @property
    def line(self) -> str:
        return self.frame.rpartition(" ")[0]


def is_own(frame: str) -> bool:
    """Whether it is in a file that was not installed."""
    return not (_INSTALLED.match(frame) or _NOT_OWN.match(frame))


def own_frame(stack: Sequence[str] | None) -> str | None:
    """The innermost frame of the program's own or, if it is installed, outside the frameworks."""
    frames = [each for each in reversed(stack or ()) if not _NOT_OWN.match(each)]
    installed = (each for each in frames if not _FRAMEWORK.match(each))
    return next(filter(is_own, frames), next(installed, None))


def commonest_place(samples: Counter[tuple[str, ...]]) -> Place | None:
    """The innermost function that, with those it calls, has most samples; else the likeliest."""
    paths = {stack: _path_of(stack) for stack in samples}
    counts: Counter[str] = Counter()
    depths: dict[str, int] = {}
    for stack, path in paths.items():
        counts.update(dict.fromkeys(path, samples[stack]))
        depths |= {function: depth for depth, function in enumerate(path)}
    if not counts:
        return None
    half = samples.total() / 2
    function = max(counts, key=lambda f: (counts[f] > half and depths[f] + 1, counts[f], depths[f]))
    lines: Counter[str] = Counter()
    for stack, path in paths.items():
        if function in path:
            lines[path[function]] += samples[stack]
    ((frame, _),) = lines.most_common(1)
    stack = max((s for s in samples if paths[s].get(function) == frame), key=samples.__getitem__)
    return Place(stack, frame, counts[function] / samples.total())


def _path_of(stack: Sequence[str]) -> dict[str, str]:
    """The frames that may be named, by function. What only runs a framework's loop is not one."""
    frames = [each for each in stack if not (_NOT_OWN.match(each) or _NAMELESS.search(each))]
    loop = max((i for i, each in enumerate(frames) if _RUNS_LOOP.match(each)), default=-1)
    inner = frames[loop + 1 :]
    named = [*filter(is_own, inner)] or [f for f in inner if not _FRAMEWORK.match(f)]
    return {_function_of(each): each for each in named or frames[-1:] or stack[-1:]}


def _function_of(frame: str) -> str:
    """The lines of a module's top level have nothing in common, so each stands alone."""
    return frame if frame.endswith(" <module>") else re.sub(r":\d+ ", " ", frame)


def waits_on(stack: Sequence[str]) -> str | None:
    """What a stack that ends in the standard library is blocked on, such as "a queue"."""
    inner = list(itertools.takewhile(lambda frame: frame.startswith("python3."), reversed(stack)))
    return next((what for what, file in _AWAITED.items() if any(map(file.match, inner))), None)


def awaits_work(stack: Sequence[str]) -> bool:
    """Whether it is waiting for other ranks, or for work that it gave a device."""
    return bool(_AWAITS_WORK.match(next((f for f in stack[::-1] if not _NOT_OWN.match(f)), "")))
