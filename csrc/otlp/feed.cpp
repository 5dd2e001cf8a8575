#include "otlp/feed.h"

namespace stepring::otlp {
namespace {

constexpr std::string_view kScope = "\x0a\x0a\x0a\x08stepring";  // scope { name: "stepring" }
constexpr size_t kEnvelopeBytes = 64;

// One for each thread, not for each feed: a node's flusher follows many streams.
char* scratch() {
  thread_local const std::unique_ptr<char[]> buffer(new char[Feed::kMaxRequestBytes]);
  return buffer.get();
}

}  // namespace

std::optional<Request> Feed::next() {
  if (ready_.empty()) {
    out_ = begin_ = scratch();
    limit_ = begin_ + kMaxRequestBytes - kMaxItemBytes - kEnvelopeBytes;
    const auto seal_rest = [&] {
      if (items_ > 0 || pass_.reader().cursor() > covered_) seal(pass_.reader().cursor());
    };
    try {
      while (ready_.empty() && out_ - begin_ < ptrdiff_t{kMaxRequestBytes / 2} && pass_.advance()) {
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
  news_.on_chunk(state);
  if (state_ && state_->rank == state.rank && state_->flags == state.flags) return;
  if (items_ > 0) seal(pass_.reader().cursor());
  if (!state_) hyperpod_ = HyperPodWire::of(pass_.reader());
  state_ = state;
  resource_ = encode_resource(pass_.reader());
  source_.run_hash = spans::hash_text(pass_.reader().run());
}

inline void Feed::on_event(const Event& event, const spans::Span* span) {
  accounted_ += event.sequence >= first_;
  if (signal_ != Signal::kLogs) return;
  if (hyperpod_) [[unlikely]] {
    return on_hyperpod_event(event, span);
  }
  const journal::State* const news = news_.take();
  if (event.sequence < first_) return;
  out_ = put_log_record(room(), source_, event, span, pass_.pairer().global_step(event.step), news);
}

[[gnu::noinline]] void Feed::on_hyperpod_event(const Event& event, const spans::Span* span) {
  const HyperPodWire::Place place =
      hyperpod_->place(source_.names, event, span, pass_.pairer().global_step(event.step));
  if (event.sequence < first_ || !hyperpod_->exports(*state_)) return;
  out_ = hyperpod_->put(room(), source_.names, event, span, place);
  items_ += place.ends_whole_save;
}

inline void Feed::on_span(const spans::Span& span, const spans::Ending& ending) {
  if (signal_ != Signal::kTraces || pass_.position() < first_ || hyperpod_) return;
  out_ = put_span(room(), source_, span, ending);
}

inline char* Feed::room() {
  if (out_ + resource_.size() > limit_) seal(pass_.position());
  ++items_;
  return out_;
}

// request { 1: resource_items { 1: resource, 2: scope_items { 1: scope, 2: item... } } }
void Feed::seal(uint64_t cursor) {
  covered_ = std::max(covered_, cursor);
  Request& request = ready_.emplace_back(Request{{}, std::exchange(items_, 0), covered_});
  if (request.items == 0) return;
  const size_t scope_size = kScope.size() + static_cast<size_t>(out_ - begin_);
  const size_t size =
      2 + varint_size(resource_.size()) + resource_.size() + varint_size(scope_size) + scope_size;
  std::string& bytes = request.bytes;
  bytes.reserve(size + 1 + kMaxVarint);
  append_varint(bytes += sized_field(1), size);
  append_sized(bytes += sized_field(1), resource_);
  append_varint(bytes += sized_field(2), scope_size);
  bytes.append(kScope).append(begin_, out_);
  out_ = begin_;
}

}  // namespace stepring::otlp
