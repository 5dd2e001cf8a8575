"""All that runs in the training process. Private: these names are for stepring's own adapters.

An adapter's hooks pass the exception barrier (`guarded`, `around`), and drive a `StepMachine`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from stepring.recording._after_import import after_import
from stepring.recording._checkpoint import Checkpoint
from stepring.recording._recorder import Recorder, current_options, current_recorder
from stepring.recording._start import make_way_for_hyperpod, start_for_framework, start_until_exit
from stepring.recording._torch_compile import hide_hooks
from stepring.recording._writer import (
    BatchesBase,
    Collective,
    Collectives,
    DoubtsBase,
    Flag,
    Group,
    LightningBase,
    LoopBase,
    ModelBase,
    ModelsBase,
    Outermost,
    PassBase,
    Sequel,
    Sizes,
    Span,
    Transfer,
    UndecidedBase,
    WorkBase,
    log_batch,
    size_of_batch,
    uses_cycle_counter,
)

if TYPE_CHECKING:
    from stepring.recording._attachment import Attachment, export_token
    from stepring.recording._barrier import (
        Around,
        Method,
        absorb,
        around,
        guarded,
        guarded_and_retried,
        on_error,
    )
    from stepring.recording._steps import StepMachine
else:

    def __getattr__(name: str) -> object:
        """A program with no adapter does not load these."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (import_module(f"{__name__}.{each}") for each in _FOR_ADAPTERS)
        return next(vars(home)[name] for home in homes if name in vars(home))


_FOR_ADAPTERS = ("_barrier", "_attachment", "_steps")

__all__ = [  # noqa: RUF022
    "Around", "Flag", "Method", "Outermost", "around", "guarded", "guarded_and_retried", "on_error",
    "StepMachine", "Attachment", "export_token", "after_import", "hide_hooks",
    "Checkpoint", "Recorder", "Span", "current_options", "current_recorder", "uses_cycle_counter",
    "make_way_for_hyperpod", "start_for_framework", "start_until_exit",
    "Collective", "Collectives", "Group", "Transfer", "absorb", "log_batch", "size_of_batch",
    "BatchesBase", "DoubtsBase", "LoopBase", "ModelBase", "ModelsBase", "PassBase", "Sequel",
    "Sizes", "UndecidedBase", "WorkBase", "LightningBase",
]  # fmt: skip
