"""Sends a run, its metrics and its findings as OTLP: encoding, transports and delivery."""

from stepring.otlp._delivery import Delivery, ExportError, send_run
from stepring.otlp._finding_log import FindingLog
from stepring.otlp._metrics import encode_metrics
from stepring.otlp._sender import open_senders
from stepring.otlp._single_try import NotSentError, SingleTrySender
from stepring.otlp._transport import Verdict

__all__ = [
    "Delivery",
    "ExportError",
    "FindingLog",
    "NotSentError",
    "SingleTrySender",
    "Verdict",
    "encode_metrics",
    "open_senders",
    "send_run",
]
