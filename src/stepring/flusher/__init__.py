"""The hosts of the flusher thread. Private."""

from stepring.flusher._host import InlineHost

__all__ = ["InlineHost"]
