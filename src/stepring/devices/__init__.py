"""Readings of GPUs, network links and the processes of ranks. Private."""

from stepring.devices._sampler import Sampler
from stepring.devices._source import Rank, Source
from stepring.devices._sources import source_openers

__all__ = ["Rank", "Sampler", "Source", "source_openers"]
