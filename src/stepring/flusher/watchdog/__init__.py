"""`on_hang="abort"`: ends a node's ranks once the whole job is certain to hang. docs/hangs.md."""

from stepring.flusher.watchdog._watchdog import Watchdog

__all__ = ["Watchdog"]
