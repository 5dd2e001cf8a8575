#include "journal/chunk.h"

#include "base/crc32c.h"

namespace stepring::journal {
namespace {

// The most that one event adds: itself, and a definition of its name and of each key.
static_assert(kTargetPayloadBytes + 512 + kMaxAttributeBytes +
                  (kMaxAttributes + 1) * (kMaxNameBytes + 5) <=
              kMaxPayloadBytes);

uint16_t header_crc(const ChunkHeader& header) {
  return static_cast<uint16_t>(
      crc32c({reinterpret_cast<const char*>(&header), offsetof(ChunkHeader, header_crc)}));
}

ChunkHeader header_for(ChunkType type, std::string_view payload) {
  const uint8_t version = type == ChunkType::kTotals ? 2 : 1;
  ChunkHeader header{kChunkMagic, crc32c(payload), static_cast<uint32_t>(payload.size()),
                     type,        version,         0};
  header.header_crc = header_crc(header);
  return header;
}

}  // namespace

std::string frame_chunk(ChunkType type, std::string_view payload) {
  std::string chunk(sizeof(ChunkHeader), '\0');
  put_fixed(chunk.data(), header_for(type, payload));
  return chunk.append(payload);
}

std::optional<ChunkHeader> parse_chunk_header(std::string_view bytes) {
  if (bytes.size() < sizeof(ChunkHeader)) return std::nullopt;
  const auto header = load<ChunkHeader>(bytes.data());
  if (header.magic != kChunkMagic || header.header_crc != header_crc(header)) return std::nullopt;
  if (header.payload_size > kMaxPayloadBytes) return std::nullopt;
  return header;
}

void ChunkEncoder::begin(int64_t written_ns) {
  out_ = buffer_.data() + kPreambleBytes;
  defined_ = (uint64_t{1} << name::kFirstUser) - 1;
  count_ = 0;
  time_ = written_ns_ = written_ns;
  step_ = 0;
  track_ = 0;
}

void ChunkEncoder::add_context(const Event& event, const Names& names) {
  define(event.name, names);
  for_each_attribute(event.attributes, [&](const Attribute& each) { define(each.key, names); });
  if (event.track != track_) out_ = put_varint(put_fixed(out_, kSetTrack), event.track);
  track_ = event.track;
}

void ChunkEncoder::define(NameId id, const Names& names) {
  if (defined_[id]) return;
  defined_[id] = true;
  out_ = put_sized(put_varint(put_fixed(out_, kDefineName), id), names[id]);
}

std::string_view ChunkEncoder::finish(uint64_t first, const State& state) {
  char preamble[kPreambleBytes - sizeof(ChunkHeader)];
  char* out = put_varint(put_varint(preamble, first), count_);
  out = put_varint(put_fixed(out, written_ns_), zigzag(state.skew_ms));
  out = put_varint(put_varint(out, state.rank), state.flags);
  size_t losses = state.losses.size();
  while (losses > 0 && state.losses[losses - 1] == 0) --losses;
  out = put_varint(out, losses);
  for (size_t i = 0; i < losses; ++i) out = put_varint(out, state.losses[i]);

  char* const payload = buffer_.data() + kPreambleBytes - (out - preamble);
  put_bytes(payload, {preamble, out});
  char* const chunk = payload - sizeof(ChunkHeader);
  put_fixed(chunk, header_for(ChunkType::kEvents, {payload, out_}));
  return {chunk, out_};
}

ChunkDecoder::ChunkDecoder(std::string_view payload_untrusted) : in_(payload_untrusted) {
  first_ = in_.varint();
  count_ = in_.varint();
  state_.written_ns = in_.fixed<int64_t>();
  state_.skew_ms = unzigzag(in_.varint());
  state_.rank = static_cast<uint32_t>(in_.varint());
  state_.flags = static_cast<uint32_t>(in_.varint());
  const uint64_t losses = in_.varint();
  for (uint64_t i = 0; i < losses && in_.ok(); ++i) {
    const uint64_t value = in_.varint();
    if (i < kLossCount) state_.losses[i] = value;
  }
  if (first_ >= uint64_t{1} << 62 || count_ > payload_untrusted.size()) in_.fail();
}

bool ChunkDecoder::decode_record(Place& at, Names& names, Event& event) const {
  ByteReader in({at.record, in_.rest().data() + in_.rest().size()});
  const auto head = in.fixed<uint8_t>();
  const uint64_t number = in.varint();  // of a track, or else of a name
  if (head == kSetTrack) {
    at.track = number;
  } else if (head == kDefineName) {
    if (!names.define(number, in.sized())) return false;
  } else {
    if (!move_on(at, head, in) || !names.knows(number)) return false;
    event = event_at(at, head, static_cast<Kind>(head & 3), static_cast<NameId>(number));
    if ((head & kHasSpanId) != 0) event.span_id = in.fixed<uint64_t>();
    if ((head & kHasAttributes) != 0) event.attributes = in.sized();
    if (!event.attributes.empty() && !valid_attributes(event.attributes, names)) return false;
    ++at.sequence;
  }
  at.record = in.rest().data();
  return in.ok();
}

}  // namespace stepring::journal
