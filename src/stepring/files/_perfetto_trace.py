"""Writes the packets of a Perfetto trace."""

from typing import BinaryIO

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as pb  # type: ignore[import-untyped]

from stepring.files._nesting import Slice
from stepring.files._values import encodable

_BATCH = 256  # packets in one write
# Looked up once: protobuf's own lookup costs as much as setting the field.
_BEGIN, _END = pb.TrackEvent.TYPE_SLICE_BEGIN, pb.TrackEvent.TYPE_SLICE_END
_INSTANT, _COUNTER = pb.TrackEvent.TYPE_INSTANT, pb.TrackEvent.TYPE_COUNTER
_NEEDS_STATE = pb.TracePacket.SEQ_NEEDS_INCREMENTAL_STATE


class Trace:
    """Events of one track that have the same time are taken in the order of writing."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tracks = 0
        self._interned: dict[tuple[str, str], int] = {}
        self._batch = pb.Trace()
        self._packets = self._batch.packet
        self._packet().sequence_flags = pb.TracePacket.SEQ_INCREMENTAL_STATE_CLEARED

    def track(
        self, name: str, parent: int | None = None, order: int = 0, unit: str | None = None
    ) -> int:
        """Its children are shown by their `order`, and those of one name as one.

        With a `unit`, even an empty one, it is a track for `count`.
        """
        self._tracks += 1
        track = self._packet().track_descriptor
        track.uuid, track.name = self._tracks, encodable(name)
        track.child_ordering, track.sibling_order_rank = track.EXPLICIT, order
        if parent is not None:
            track.parent_uuid = parent
        if unit is not None:
            track.counter.unit_name = encodable(unit)
        return self._tracks

    def begin(self, track: int, span: Slice) -> None:
        """A single event needs no `end`."""
        packet = self._packet()
        packet.timestamp, packet.sequence_flags = max(span.start_ns, 0), _NEEDS_STATE
        event = packet.track_event
        event.type, event.track_uuid = _INSTANT if span.status is None else _BEGIN, track
        event.name_iid = self._intern(packet, "event_names", span.name)
        for key, value in span.attributes.items():
            argument = event.debug_annotations.add()
            argument.name_iid = self._intern(packet, "debug_annotation_names", key)
            if isinstance(value, bool):
                argument.bool_value = value
            elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
                argument.int_value = value
            elif isinstance(value, float):
                argument.double_value = value
            else:
                argument.string_value = encodable(str(value))

    def end(self, track: int, time_ns: int) -> None:
        packet = self._packet()
        packet.timestamp, packet.sequence_flags = max(time_ns, 0), _NEEDS_STATE
        event = packet.track_event
        event.type, event.track_uuid = _END, track

    def count(self, track: int, time_ns: int, value: float) -> None:
        packet = self._packet()
        packet.timestamp, event = max(time_ns, 0), packet.track_event
        event.type, event.track_uuid, event.double_counter_value = _COUNTER, track, value

    def flush(self) -> None:
        self._file.write(self._batch.SerializeToString())
        self._batch = pb.Trace()  # a cleared one would keep its memory
        self._packets = self._batch.packet

    def _intern(self, packet: pb.TracePacket, table: str, name: str) -> int:
        if (number := self._interned.get((table, name))) is None:
            number = self._interned[table, name] = len(self._interned) + 1
            getattr(packet.interned_data, table).add(iid=number, name=encodable(name))
        return number

    def _packet(self) -> pb.TracePacket:
        if len(self._packets) == _BATCH:
            self.flush()
        packet = self._packets.add()
        packet.trusted_packet_sequence_id = 1
        return packet
