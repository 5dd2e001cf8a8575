"""Answers export requests, whatever carried them, by writing run directories."""

import os
from collections import Counter
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from stepring import _core
from stepring._warn import warn_once
from stepring.model import OFFER, WELCOME
from stepring.serve._batches import Splitter, StreamBatch, read_request
from stepring.serve._deduplication import Deduplicator, Record
from stepring.serve._limits import RefusalError, Why
from stepring.serve._streams import Streams

_TOO_OLD = "a record is older than those kept for spotting duplicates"
_SYNCED_TOGETHER = 64  # each has a file open meanwhile


class Store:
    """For any number of threads."""

    def __init__(self, directory: str, max_journal_bytes: int) -> None:
        self._directory = directory
        self._streams = Streams(directory, max_journal_bytes)
        self._splitter = Splitter()

    def export(self, signal: str, body: bytes) -> bytes:
        """The response to a request, once that is stored. Raises RefusalError."""
        if signal == "logs" and body == OFFER:
            response = ExportLogsServiceResponse()
            response.partial_success.error_message = WELCOME
            return response.SerializeToString()
        if signal == "logs":
            return _response(self._store(read_request(body)))
        if not (_core.is_traces_request if signal == "traces" else _is_metrics_request)(body):
            raise RefusalError(Why.MALFORMED, f"this is no OTLP request for {signal}")
        return b""

    def _store(self, request: _core.LogsRequest) -> Counter[str]:
        """How many records were rejected, by reason."""
        rejected: Counter[str] = Counter()
        batches = self._splitter.split(request, rejected)
        full = []
        try:
            for group in _groups(batches):
                with self._streams.borrow([batch.key for batch in group]) as streams:
                    for batch in group:
                        try:
                            if batch.key not in streams:
                                streams[batch.key] = self._streams.open(batch)
                        except RefusalError as refusal:
                            full.append(refusal)
                            rejected[str(refusal)] += batch.size
                    taken = [(streams[each.key], each) for each in group if each.key in streams]
                    if taken and not group[0].numbered:
                        rejected[_TOO_OLD] += self._store_unnumbered(request, *taken[0])
                    else:
                        rejected[_TOO_OLD] += request.store([(s, p.ranges) for s, p in taken])
        except (OSError, _core.NewerFormatError) as error:
            warn_once("serve: store", f"cannot store records, so senders must wait: {error}")
            reason = getattr(error, "strerror", None) or error
            raise RefusalError(Why.UNAVAILABLE, f"cannot store records: {reason}") from error
        # The sender can keep these until there is room, if that holds up no other job's.
        if full and len(full) == len(batches):
            raise full[0]
        return +rejected

    def _store_unnumbered(
        self, request: _core.LogsRequest, stream: _core.ReceivedStream, batch: StreamBatch
    ) -> int:
        """Returns how many records came too late to be stored."""
        if not stream.ours:
            return 0
        run, name = batch.key
        path = os.path.join(self._directory, run, "received", name)
        deduplicator = Deduplicator(path, stream.cursor, stream.latest_ns)
        numbers = (number for bounds in batch.ranges for number in range(*bounds))
        new, too_old = deduplicator.filter(
            [Record(number, *request.record(number)) for number in numbers]
        )
        too_old += request.store([(stream, [(each.number, each.number + 1) for each in new])])
        if new:
            deduplicator.save(stream.cursor)
        return too_old


def _groups(batches: list[StreamBatch]) -> Iterator[list[StreamBatch]]:
    """One that is not numbered goes alone, so that no other's failure parts it from its hashes."""
    group: list[StreamBatch] = []
    for batch in batches:
        if group and not (batch.numbered and group[0].numbered and len(group) < _SYNCED_TOGETHER):
            yield group
            group = []
        group.append(batch)
    if group:
        yield group


def _is_metrics_request(body: bytes) -> bool:
    try:
        ExportMetricsServiceRequest.FromString(body)
    except DecodeError:
        return False
    return True


def _response(rejected: Counter[str]) -> bytes:
    if not rejected:
        return b""
    response = ExportLogsServiceResponse()
    response.partial_success.rejected_log_records = rejected.total()
    response.partial_success.error_message = "; ".join(rejected)
    for reason in rejected:
        warn_once(f"serve: {reason}", f"records were rejected: {reason}")
    return response.SerializeToString()
