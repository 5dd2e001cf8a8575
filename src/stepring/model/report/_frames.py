"""Tells a program's own frames from those of Python and its packages."""

import re
from collections.abc import Sequence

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


def is_own(frame: str) -> bool:
    """Whether it is in a file that was not installed."""
    return not (_INSTALLED.match(frame) or _NOT_OWN.match(frame))


def own_frame(stack: Sequence[str] | None) -> str | None:
    """The innermost frame of the program's own or, if it is installed, outside the frameworks."""
    frames = [each for each in reversed(stack or ()) if not _NOT_OWN.match(each)]
    installed = (each for each in frames if not _FRAMEWORK.match(each))
    return next(filter(is_own, frames), next(installed, None))
