"""The names of the SageMaker HyperPod Observability SDK, over stepring's recorder.

See docs/hyperpod.md.
"""

import sys
from types import ModuleType

from stepring.hyperpod._adapters import EventProcessor, KerasAdapter
from stepring.hyperpod._auto import AutoInstrumentor
from stepring.hyperpod._auto import lightning_callback as lightning_callback  # private
from stepring.hyperpod._config import Config, ExporterType, FrameworkType, OTLPConfig
from stepring.hyperpod._manual import ManualInstrumentor

__all__ = [
    "AutoInstrumentor",
    "Config",
    "EventProcessor",
    "ExporterType",
    "FrameworkType",
    "KerasAdapter",
    "ManualInstrumentor",
    "OTLPConfig",
]


def _alias(path: str) -> None:
    """Make one of the SDK's submodules importable. It has all the names."""
    parent = sys.modules[__name__]
    for part in path.split("."):
        name = f"{parent.__name__}.{part}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({each: globals()[each] for each in __all__}, __path__=[])
        setattr(parent, part, module)
        parent = module


_alias("common.types")
_alias("config.config_models")
_alias("core.event_processor")
_alias("instrumentors.manual_instrumentor")
