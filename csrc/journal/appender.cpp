#include "journal/appender.h"

#include <system_error>

#include "journal/reader.h"

namespace stepring::journal {
namespace {

// An encoder is large, and a server would make one for each stream of each request.
thread_local std::unique_ptr<ChunkEncoder> spare_encoder;

}  // namespace

Appender::Appender(const std::string& run_path, const std::string& stream, const About& about,
                   uint64_t max_bytes, Writer::BeforeTrim before_trim) {
  struct Replay {
    Appender& self;
    void on_chunk() {}
    void on_gap() {}
    void on_event(const Event& event) {
      self.steps_.assign(event.kind, event.name, event.step, static_cast<uint32_t>(event.track));
      self.latest_ns_ = std::max(self.latest_ns_, event.time_ns);
      self.ended_ |= ends_process(event);
    }
  } replay{*this};
  Reader reader(run_path, stream);
  while (reader.read(replay)) {
  }
  index_.adopt(reader.names());
  state_ = reader.state();
  first_ = reader.cursor();

  const std::string path = stream_path(run_path, stream);
  // A new segment, since the last may end in part of a chunk.
  const std::vector<uint64_t> numbers = list_segments(path);
  writer_.emplace(path, reader.about().empty() ? about : reader.about(), max_bytes,
                  numbers.empty() ? 0 : numbers.back() + 1, std::move(before_trim));
}

void Appender::raise_loss(std::string_view kind, uint64_t count) {
  for (size_t i = 0; i < kLossCount; ++i) {
    if (kLossNames[i] == kind) state_.losses[i] = std::max(state_.losses[i], count);
  }
}

inline std::optional<NameId> Appender::intern(std::string_view text, bool is_key) {
  const auto byte = [&](size_t at) { return static_cast<uint8_t>(text[at]); };
  const size_t hash = text.size() * 11 + byte(0) * 5u + byte(text.size() - 1);
  uint16_t& recent = recent_[hash % recent_.size()];
  if (index_.names()[recent] == text) return recent;
  const std::optional<NameId> id = index_.intern(text, is_key);
  if (id) recent = static_cast<uint16_t>(*id);
  return id;
}

std::optional<NameId> Appender::key(std::string_view text) {
  if (text.empty() || text.size() > kMaxNameBytes) return std::nullopt;
  const std::optional<NameId> id = intern(text, /*is_key=*/true);
  return id && (*id < name::kBuiltInCount || !is_reserved_key(text)) ? id : std::nullopt;
}

void Appender::add(std::string_view name, Event event, AttributeBuilder& attributes) {
  const auto [whole, kind] =
      event.kind == Kind::kSample ? SplitName{name, Kind::kSample} : split_event_name(name);
  const std::string_view base = cut_utf8(whole, kMaxNameBytes);
  const std::optional<NameId> id = base.empty() ? std::nullopt : intern(base, false);
  state_.losses[kBadNames] += base.empty() || base.size() < whole.size();
  if (!id && !base.empty()) {
    attributes.add_text(name::kTrueName, base);
    ++state_.losses[kExcessNames];
  }
  event.name = id.value_or(name::kOverflow);
  event.kind = kind;
  if (kind != Kind::kInstant && event.name >= name::kProcessStart &&
      event.name <= name::kProcessLost) {
    event.name = name::kOverflow;  // such as PROCESS_END_END, which must not end the process
    ++state_.losses[kBadNames];
  }
  event.step = steps_.assign(kind, event.name, event.step, static_cast<uint32_t>(event.track));
  event.attributes = attributes.bytes();
  latest_ns_ = std::max(latest_ns_, event.time_ns);
  ended_ |= ends_process(event);
  encoder().add(event, index_.names());
  if (encoder_->full()) commit(0);
}

void Appender::skip_to(uint64_t sequence) {
  if (sequence <= cursor()) return;
  if (encoder_) commit(0);
  first_ = sequence;
}

ChunkEncoder& Appender::encoder() {
  if (failed_) throw std::system_error(EIO, std::generic_category(), "an earlier write failed");
  if (!encoder_) {
    encoder_ = spare_encoder ? std::move(spare_encoder) : std::make_unique<ChunkEncoder>();
    encoder_->begin(latest_ns_);
  }
  return *encoder_;
}

void Appender::commit(int64_t alive_ns) {
  // A chunk's own time is the base of its events' times, so a later one takes a chunk of its own.
  const uint64_t count = encoder().count();
  failed_ = true;  // if what follows throws
  if (count == 0) encoder_->begin(std::max(alive_ns, latest_ns_));
  std::string_view chunks = encoder_->finish(first_, state_);
  std::string both;
  if (count > 0 && alive_ns > 0) {
    both = chunks;
    encoder_->begin(std::max(alive_ns, latest_ns_));
    chunks = both += encoder_->finish(first_ + count, state_);
  }
  const Position end = writer_->prepare(end_, chunks.size());
  writer_->append(chunks);
  end_ = end;
  first_ += count;
  failed_ = false;
  spare_encoder = std::move(encoder_);
}

}  // namespace stepring::journal
