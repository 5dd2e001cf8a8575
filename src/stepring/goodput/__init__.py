"""Where the wall time went: buckets, losses, faults' bills, and what to do about them."""

from stepring.goodput._advice import checkpoint_advice
from stepring.goodput._bills import bill_faults
from stepring.goodput._fault_causes import explain_faults
from stepring.goodput._fixes import NOTABLE_SHARE, rank_fixes
from stepring.goodput._ledger import Entry, Ledger, Timelines, make_ledger
from stepring.goodput._losses import Losses, count_losses
from stepring.goodput._metrics import job_metrics
from stepring.goodput._throughput import job_throughput

__all__ = [
    "NOTABLE_SHARE",
    "Entry",
    "Ledger",
    "Losses",
    "Timelines",
    "bill_faults",
    "checkpoint_advice",
    "count_losses",
    "explain_faults",
    "job_metrics",
    "job_throughput",
    "make_ledger",
    "rank_fixes",
]
