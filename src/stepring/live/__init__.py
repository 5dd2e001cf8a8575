"""Follows a run as it grows: its findings and metrics, for the flusher, `serve` and `top` alike."""

from stepring.live._findings import INTERVAL_S, LiveFindings, Update, rest_after
from stepring.live._follower import Follower, follow
from stepring.live._prometheus import CONTENT_TYPE, exposition, format_points
from stepring.live._series import RunSeries

__all__ = [
    "CONTENT_TYPE",
    "INTERVAL_S",
    "Follower",
    "LiveFindings",
    "RunSeries",
    "Update",
    "exposition",
    "follow",
    "format_points",
    "rest_after",
]
