#include "files/perfetto.h"

#include "base/wire.h"
#include "files/nester.h"

namespace stepring::files {
namespace {

// The numbers of perfetto_trace.proto.
namespace pb {
constexpr int kPacket = 1;
namespace packet {
constexpr int kTimestamp = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13, kTrack = 60;
constexpr uint64_t kStateCleared = 1, kNeedsState = 2;
}  // namespace packet
namespace event {
constexpr int kArgument = 4, kType = 9, kName = 10, kTrack = 11, kDoubleValue = 44;
constexpr uint64_t kBegin = 1, kEnd = 2, kInstant = 3, kCounter = 4;
}  // namespace event
namespace argument {
constexpr int kName = 1, kBool = 2, kInteger = 4, kDouble = 5, kText = 6;
}
namespace interned {
constexpr int kEventNames = 2, kArgumentNames = 3, kId = 1, kName = 2;
}
namespace track {
constexpr int kId = 1, kName = 2, kParent = 5, kCounter = 8, kChildOrdering = 11, kOrder = 12;
constexpr int kCounterUnit = 6;
constexpr uint64_t kExplicit = 3;
}  // namespace track
}  // namespace pb

constexpr uint64_t kPacketSequence = 1;
constexpr size_t kPacketsBytes = 256 << 10;  // in one write
constexpr size_t kNumbersBytes = 128;        // room for the tags and numbers of any one message
constexpr Track kSaving = UINT64_MAX;        // the track of checkpoints' background parts

char* put_number(char* out, int field, uint64_t value) {
  *out++ = protobuf::varint_field(field);
  return put_varint(out, value);
}

char* put_argument(char* out, const Value& value) {
  using namespace pb::argument;
  switch (value.type) {
    case Value::kFalse:
    case Value::kTrue:
      return put_number(out, kBool, value.type == Value::kTrue);
    case Value::kInteger:
      return put_number(out, kInteger, static_cast<uint64_t>(value.integer));
    case Value::kFloat:
      return put_fixed(put_fixed(out, protobuf::fixed64_field(kDouble)), value.real);
    default:
      return protobuf::put_text(out, kText, value.text);
  }
}

uint64_t timestamp(int64_t time_ns) { return static_cast<uint64_t>(std::max<int64_t>(time_ns, 0)); }

}  // namespace

// Each lane is a track, since Perfetto drops slices that partly overlap on one.
class PerfettoTrace::Rows {
 public:
  // The title and the order of a track's row.
  using Place = std::function<std::pair<std::string, uint64_t>(Track)>;

  Rows(PerfettoTrace& trace, uint64_t parent, Place place)
      : trace_(trace), parent_(parent), place_(std::move(place)) {}

  void add(Slice& slice) {
    close(slice.start_ns);
    Fields& arguments = slice.attributes;
    if (slice.step != kNoStep) arguments.set("step", Value::of_integer(slice.step));
    if (slice.went_wrong()) {
      const char* const key = arguments.find("status") ? "stepring.status" : "status";
      arguments.set(key, Value::of_text(name_of(slice.outcome)));
    }
    trace_.begin(track_of(slice.track, slice.is_span() ? nester_.open(slice) : 0), slice);
  }

  void close(int64_t until_ns = INT64_MAX) {
    nester_.close(until_ns, [&](const Nester::Open& span) {
      trace_.end(track_of(span.track, span.lane), span.end_ns);
    });
  }

 private:
  uint64_t track_of(Track track, uint64_t lane) {
    uint64_t& id = tracks_[{track, lane}];
    if (id == 0) {
      const auto [title, order] = place_(track);
      id = trace_.track(title, parent_, order);
    }
    return id;
  }

  PerfettoTrace& trace_;
  uint64_t parent_;
  Place place_;
  Nester nester_;
  std::map<std::pair<Track, uint64_t>, uint64_t> tracks_;
};

PerfettoTrace::PerfettoTrace(Write write) : write_(std::move(write)) {
  std::string packet;
  protobuf::append_number(packet, pb::packet::kSequence, kPacketSequence);
  protobuf::append_number(packet, pb::packet::kFlags, pb::packet::kStateCleared);
  add_packet(packet);
}

uint64_t PerfettoTrace::track(std::string_view name, uint64_t parent, uint64_t order,
                              std::optional<std::string_view> unit) {
  using namespace protobuf;
  std::string track, counter, packet;
  append_number(track, pb::track::kId, ++tracks_);
  append_bytes(track, pb::track::kName, name);
  if (parent != 0) append_number(track, pb::track::kParent, parent);
  if (unit) {
    append_bytes(counter, pb::track::kCounterUnit, *unit);
    append_bytes(track, pb::track::kCounter, counter);
  }
  append_number(track, pb::track::kChildOrdering, pb::track::kExplicit);
  append_number(track, pb::track::kOrder, order);
  append_number(packet, pb::packet::kSequence, kPacketSequence);
  append_bytes(packet, pb::packet::kTrack, track);
  add_packet(packet);
  return tracks_;
}

void PerfettoTrace::count(uint64_t track, int64_t time_ns, double value) {
  char packet[kNumbersBytes];
  char* out = put_number(packet, pb::packet::kTimestamp, timestamp(time_ns));
  out = put_number(out, pb::packet::kSequence, kPacketSequence);
  out = protobuf::put_message(out, pb::packet::kEvent, [&](char* at) {
    at = put_number(at, pb::event::kType, pb::event::kCounter);
    at = put_number(at, pb::event::kTrack, track);
    at = put_varint(at, protobuf::tag(pb::event::kDoubleValue, protobuf::kFixed64));
    return put_fixed(at, value);
  });
  add_packet({packet, out});
}

void PerfettoTrace::add_row(std::string_view title, uint64_t parent, uint64_t order,
                            std::span<Slice> slices) {
  Rows rows(*this, parent, [&](Track) { return std::pair(std::string(title), order); });
  for (Slice& slice : slices) rows.add(slice);
  rows.close();
}

void PerfettoTrace::add_process(uint64_t parent, const SliceSource& source,
                                const Advance& advance) {
  Sorter sorter([&] { advance(0); });
  std::optional<uint32_t> training;
  std::string packed;
  const auto keep = [&](Slice& slice) {
    if (!training && slice.name == "BATCH") training = static_cast<uint32_t>(slice.track);
    if (slice.name == kBuiltInNames[name::kCheckpointAsync]) slice.track = kSaving;
    sorter.add(slice.key(0, sorter), slice.pack(packed));
  };
  // A span is two events, and this is the first half of the work on them.
  read_slices(source, keep, [&](uint64_t events) { advance(events / 2); });

  std::map<uint32_t, uint64_t> threads;
  Rows rows(*this, parent, [&](Track track) -> std::pair<std::string, uint64_t> {
    if (track == kSaving) return {"background checkpoints", 1};
    const auto thread = static_cast<uint32_t>(track);
    const std::string name = thread != 0 ? "thread " + std::to_string(thread) : "process";
    const uint64_t order =
        thread == training ? 0 : threads.try_emplace(thread, threads.size() + 1).first->second;
    // A row for each task would be thousands of rows.
    if (track >> 32 != 0) return {name + ", tasks", 2 * order + 1};
    return {name, 2 * order};
  });
  constexpr uint64_t kSlicesInAdvance = 1 << 13;
  Slice slice;
  uint64_t done = 0;
  for (Sorter::Cursor each(sorter); !each.done(); each.next()) {
    slice.unpack(each);
    rows.add(slice);
    if (++done % kSlicesInAdvance == 0) advance(kSlicesInAdvance);
  }
  rows.close();
  advance(done % kSlicesInAdvance);
}

template <typename Fill>
void PerfettoTrace::add_event(int64_t time_ns, size_t most_bytes, Fill&& fill) {
  using namespace pb::packet;
  char* const start = room_in(packet_, kNumbersBytes + most_bytes);
  char* out = put_number(start, kTimestamp, timestamp(time_ns));
  out = protobuf::put_message(put_number(out, kSequence, kPacketSequence), kEvent, fill);
  if (!newly_interned_.empty()) out = protobuf::put_text(out, kInterned, newly_interned_);
  newly_interned_.clear();
  add_packet({start, put_number(out, kFlags, kNeedsState)});
}

void PerfettoTrace::begin(uint64_t track, const Slice& slice) {
  size_t most_bytes = kNumbersBytes + slice.name.size();
  for (const auto& [key, value] : slice.attributes) {
    most_bytes += kNumbersBytes + key.size() + value.text.size();
  }
  const uint64_t name = intern(names_, pb::interned::kEventNames, slice.name);
  add_event(slice.start_ns, most_bytes, [&](char* out) {
    for (const Field& field : slice.attributes) {
      const uint64_t key = intern(keys_, pb::interned::kArgumentNames, field.key);
      out = protobuf::put_message(out, pb::event::kArgument, [&](char* at) {
        return put_argument(put_number(at, pb::argument::kName, key), field.value);
      });
    }
    using namespace pb::event;
    out = put_number(out, kType, slice.is_span() ? kBegin : kInstant);
    return put_number(put_number(out, kName, name), kTrack, track);
  });
}

void PerfettoTrace::end(uint64_t track, int64_t time_ns) {
  using namespace pb::event;
  add_event(time_ns, 0,
            [&](char* out) { return put_number(put_number(out, kType, kEnd), kTrack, track); });
}

uint64_t PerfettoTrace::intern(Interned& table, uint32_t field, std::string_view name) {
  if (const auto found = table.find(name); found != table.end()) return found->second;
  const uint64_t id = names_.size() + keys_.size() + 1;
  table.emplace(name, id);
  std::string entry;
  protobuf::append_number(entry, pb::interned::kId, id);
  protobuf::append_bytes(entry, pb::interned::kName, name);
  protobuf::append_bytes(newly_interned_, field, entry);
  return id;
}

void PerfettoTrace::add_packet(std::string_view fields) {
  out_ += protobuf::sized_field(pb::kPacket);
  append_sized(out_, fields);
  if (out_.size() >= kPacketsBytes) flush();
}

void PerfettoTrace::flush() {
  write_(out_);
  out_.clear();
}

}  // namespace stepring::files
