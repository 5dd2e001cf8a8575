"""Lightning's entry point. It is outside `stepring`, whose import can fail, and this must not."""

import os
import sys
from contextlib import suppress


def lightning_callbacks() -> list[object]:
    """Lightning calls this for every Trainer, wherever stepring is installed."""
    own = _is_true("STEPRING_AUTO_INSTRUMENT")
    hyperpod = _is_true("HYPERPOD_OBSERVABILITY_AUTO_INSTRUMENT")
    if not (own or hyperpod or "stepring" in sys.modules or "STEPRING_CONFIG" in os.environ):
        return []
    try:
        from stepring._auto import lightning_callbacks

        return lightning_callbacks(asked=own, hyperpod=hyperpod)
    except Exception as error:
        if (own or hyperpod) and not hasattr(sys, "_stepring_unusable"):
            vars(sys)["_stepring_unusable"] = True  # sitecustomize warns of the same
            with suppress(Exception):
                sys.stderr.write(
                    f"stepring: nothing is recorded, and training goes on: {error!r}\n"
                )
        return []


def _is_true(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("true", "1", "yes", "on")
