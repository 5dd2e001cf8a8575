#include "otlp/feed.h"

#include "samples/origin.h"

namespace stepring::otlp {
namespace {

constexpr std::string_view kScope = "\x0a\x0a\x0a\x08stepring";  // scope { name: "stepring" }
constexpr size_t kEnvelopeBytes = 64;

thread_local std::array<std::unique_ptr<char[]>, 2> spare_buffers;

Buffer take_buffer() {
  for (auto& spare : spare_buffers) {
    if (spare) return Buffer(spare.release());
  }
  return Buffer(new char[Feed::kMaxRequestBytes]);
}

}  // namespace

void Recycle::operator()(char* buffer) const {
  for (auto& spare : spare_buffers) {
    if (!spare) return spare.reset(buffer);
  }
  delete[] buffer;
}

Feed::Feed(const std::string& run_path, const std::string& stream, Signal signal, uint64_t cursor)
    : pass_(run_path, stream, *this),
      source_(pass_.names()),
      signal_(signal),
      first_(cursor),
      covered_(cursor) {}

std::optional<Request> Feed::next() {
  at_end_ = false;
  if (ready_.empty()) {
    const auto seal_rest = [&] {
      if (items_ > 0 || pass_.reader().cursor() > covered_) seal(pass_.reader().cursor());
    };
    try {
      while (!at_end_ && ready_.empty() && out_ - begin_ < ptrdiff_t{kMaxRequestBytes / 2}) {
        at_end_ = !pass_.advance();
      }
    } catch (...) {
      seal_rest();
      throw;
    }
    seal_rest();
  }
  if (ready_.empty()) return std::nullopt;
  Request request = std::move(ready_.front());
  ready_.pop_front();
  return request;
}

uint64_t Feed::take_skipped() {
  const uint64_t passed = std::max(pass_.reader().cursor(), first_) - first_;
  return passed - std::exchange(accounted_, passed);
}

void Feed::on_chunk() {
  const journal::State& state = pass_.reader().state();
  state_changes_.on_chunk(state);
  if (state_ && state_->rank == state.rank && state_->flags == state.flags) return;
  if (items_ > 0) seal(pass_.reader().cursor());
  if (!state_) hyperpod_ = HyperPodWire::of(pass_.reader());
  if (signal_ == Signal::kTraces && !hyperpod_) first_span_ = first_;
  state_ = state;
  const auto samples = samples::origin_of(pass_.reader());
  source_.synthetic = samples.has_value();
  resource_ = samples ? encode_resource(samples->about) : encode_resource(pass_.reader());
  source_.begin(signal_ == Signal::kLogs ? detail::kLogAttributes : detail::kSpanAttributes,
                pass_.reader().run());
}

[[gnu::always_inline]] inline void Feed::on_event(const Event& event, const spans::Span* span) {
  accounted_ += event.sequence >= first_;
  if (signal_ == Signal::kLogs) add_log_record(copy_of(event), span);
}

void Feed::on_sample(const Event& event) { on_event(event, nullptr); }

[[gnu::noinline]] void Feed::add_log_record(const Event& event, const spans::Span* span) {
  if (hyperpod_) return add_hyperpod_record(event, span);
  const journal::State* const new_state = state_changes_.take();
  if (event.sequence < first_) return;
  out_ = put_log_record(room(), source_, event, span, pass_.pairer().global_step(event.step),
                        new_state);
}

[[gnu::noinline]] void Feed::add_hyperpod_record(const Event& event, const spans::Span* span) {
  const HyperPodWire::Place place =
      hyperpod_->place(source_.names, event, span, pass_.pairer().global_step(event.step));
  if (event.sequence < first_ || !hyperpod_->exports(*state_)) return;
  out_ = hyperpod_->put(room(), source_.names, event, span, place);
  items_ += place.ends_whole_save;
}

[[gnu::always_inline]] inline void Feed::on_span(const spans::Span& span,
                                                 const spans::Ending& ending) {
  if (pass_.position() >= first_span_) out_ = put_span(room(), source_, span, ending);
}

[[gnu::always_inline]] inline char* Feed::room() {
  if (out_ >= limit_) [[unlikely]] {
    begin_request();
  }
  ++items_;
  return out_;
}

[[gnu::noinline]] void Feed::begin_request() {
  if (items_ > 0) seal(pass_.position());
  buffer_ = take_buffer();
  out_ = begin_ = buffer_.get() + kEnvelopeBytes + resource_.size();
  limit_ = buffer_.get() + kMaxRequestBytes - kMaxItemBytes;
}

// request { 1: resource_items { 1: resource, 2: scope_items { 1: scope, 2: item... } } }
void Feed::seal(uint64_t cursor) {
  covered_ = std::max(covered_, cursor);
  std::string_view bytes;
  if (items_ > 0) {
    const auto items_size = static_cast<size_t>(out_ - begin_);
    const size_t scope_size = kScope.size() + items_size;
    const size_t size =
        2 + varint_size(resource_.size()) + resource_.size() + varint_size(scope_size) + scope_size;
    char* const start = out_ - size - varint_size(size) - 1;
    char* at = put_varint(put_fixed(start, sized_field(1)), size);
    at = put_text(at, 1, resource_);
    put_bytes(put_varint(put_fixed(at, sized_field(2)), scope_size), kScope);
    bytes = {start, out_};
  }
  ready_.push_back({std::move(buffer_), bytes, std::exchange(items_, 0), covered_});
  out_ = begin_ = limit_ = nullptr;
}

}  // namespace stepring::otlp
