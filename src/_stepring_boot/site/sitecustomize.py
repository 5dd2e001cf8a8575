"""`stepring run` puts this folder on PYTHONPATH, so every interpreter of the job runs this first.

That may be any Python 3, with or without stepring, so nothing is imported until a framework is.
"""

import os
import sys
import time

_FRAMEWORKS = (
    *("torch", "keras", "transformers", "lightning", "pytorch_lightning"),
    *("lightning_fabric", "safetensors.torch"),  # or these would be half imported when PyTorch is
)


class _FirstFramework:
    """An import finder that attaches stepring just before a framework is imported."""

    waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if not self.waiting or name not in _FRAMEWORKS:
            return None
        self.waiting = False
        try:
            from stepring._auto import attach

            attach()
        except Exception as error:
            if sys.stderr is not None and not hasattr(sys, "_stepring_unusable"):
                vars(sys)["_stepring_unusable"] = True  # Lightning's entry point warns of the same
                sys.stderr.write(
                    f"stepring: nothing is recorded, and training goes on: {sys.executable} cannot"
                    f" load stepring ({error!r}). Install it for that interpreter.\n"
                )
            return None
        from importlib.util import find_spec

        return find_spec(name)  # again, now that stepring's own finder is there


def _note_start() -> None:
    """Start-up counts from now. `stepring.recording.process` reads this."""
    vars(sys)["_stepring_began_ns"] = int(time.monotonic() * 1e9)


def _run_the_hidden_one() -> None:
    """Import the `sitecustomize` that this one stands in front of, if there is one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


sys.meta_path.insert(0, _FirstFramework())  # type: ignore[arg-type]
_note_start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_start)
_run_the_hidden_one()
