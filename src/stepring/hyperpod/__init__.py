"""The names of the SageMaker HyperPod Observability SDK, over stepring's recorder.

See docs/hyperpod.md.
"""

from stepring.hyperpod._adapters import EventProcessor, KerasAdapter
from stepring.hyperpod._auto import AutoInstrumentor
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
