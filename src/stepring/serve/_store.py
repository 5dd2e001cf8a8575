"""Answers export requests, whatever carried them, by writing run directories."""

import os
import threading
from collections import Counter

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stepring import _core
from stepring.recording._warn import warn_once
from stepring.serve import _limits
from stepring.serve._limits import RefusalError, Why
from stepring.serve._records import Parcel, read_parcels
from stepring.serve._stream import Stream

_DISCARDED = {"traces": ExportTraceServiceRequest, "metrics": ExportMetricsServiceRequest}
_TOO_OLD = "a record is older than those kept for spotting duplicates"


def list_runs(directory: str) -> list[str]:
    paths = (os.path.join(directory, name) for name in sorted(os.listdir(directory)))
    return [path for path in paths if os.path.isdir(os.path.join(path, "journal"))]


class Store:
    """For any number of threads."""

    def __init__(self, directory: str, max_journal_bytes: int) -> None:
        self._directory = directory
        self._max_journal_bytes = max_journal_bytes
        self._idle: dict[tuple[str, str], Stream] = {}  # the longest idle first
        self._lock = threading.Lock()
        self._stream_locks = [threading.Lock() for _ in range(64)]

    def export(self, signal: str, body: bytes) -> bytes:
        """The response to a request, once that is stored. Raises RefusalError."""
        try:
            if signal != "logs":
                _DISCARDED[signal]().ParseFromString(body)
                return b""
            request = logs.ExportLogsServiceRequest.FromString(body)
        except DecodeError:
            raise RefusalError(Why.MALFORMED, f"this is no OTLP request for {signal}") from None

        rejected: Counter[str] = Counter()
        parcels = read_parcels(request.resource_logs, rejected)
        full = []
        for parcel in parcels:
            try:
                rejected[_TOO_OLD] += self._store(parcel)
            except RefusalError as refusal:
                full.append(refusal)
                rejected[str(refusal)] += len(parcel.records)
            except (OSError, _core.NewerFormatError) as error:
                warn_once("serve: store", f"cannot store records, so senders must wait: {error}")
                reason = getattr(error, "strerror", None) or error
                raise RefusalError(Why.UNAVAILABLE, f"cannot store records: {reason}") from error
        # The sender can keep these until there is room, if that holds up no other job's.
        if full and len(full) == len(parcels):
            raise full[0]

        response = logs.ExportLogsServiceResponse()
        if rejected.total():
            response.partial_success.rejected_log_records = rejected.total()
            response.partial_success.error_message = "; ".join(+rejected)
            for reason in +rejected:
                warn_once(f"serve: {reason}", f"records were rejected: {reason}")
        return response.SerializeToString()

    def _store(self, parcel: Parcel) -> int:
        key = parcel.run, parcel.stream
        run_path = os.path.join(self._directory, parcel.run)
        with self._stream_locks[hash(key) % len(self._stream_locks)]:
            with self._lock:
                stream = self._idle.pop(key, None)
                if not os.path.isdir(path := os.path.join(run_path, "journal", parcel.stream)):
                    stream = None  # if there was one, its run has been deleted
                    self._require_room(run_path)
                    os.makedirs(path, exist_ok=True)
            stream = stream or Stream(run_path, parcel, self._max_journal_bytes)
            too_old = stream.store(parcel)
            with self._lock:
                if not stream.ended:
                    self._idle[key] = stream
                if len(self._idle) > _limits.MAX_OPEN_STREAMS:
                    del self._idle[next(iter(self._idle))]
        return too_old

    def _require_room(self, run_path: str) -> None:
        if os.path.isdir(os.path.join(run_path, "journal")):
            if len(_core.list_streams(run_path)) < _limits.MAX_RUN_STREAMS:
                return
            message = f"a run has its {_limits.MAX_RUN_STREAMS:,} processes: use a new run name"
        elif len(list_runs(self._directory)) < _limits.MAX_RUNS:
            return
        else:
            message = f"the server has its {_limits.MAX_RUNS:,} runs: move or delete some"
        warn_once(f"serve: {message}", message)
        raise RefusalError(Why.FULL, message)
