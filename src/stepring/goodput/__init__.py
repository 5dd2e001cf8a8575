"""Where the wall time went: buckets, faults' bills, and checkpoint advice."""

from stepring.goodput._advice import checkpoint_advice
from stepring.goodput._bills import bill_faults
from stepring.goodput._fault_causes import explain_faults
from stepring.goodput._ledger import Entry, Ledger, Timelines, make_ledger
from stepring.goodput._metrics import job_metrics

__all__ = [
    "Entry",
    "Ledger",
    "Timelines",
    "bill_faults",
    "checkpoint_advice",
    "explain_faults",
    "job_metrics",
    "make_ledger",
]
