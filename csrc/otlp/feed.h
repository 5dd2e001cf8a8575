// Follows a stream and encodes it as the export requests of one signal.
#pragma once

#include <memory>

#include "otlp/hyperpod.h"
#include "otlp/items.h"
#include "spans/state_changes.h"

namespace stepring::otlp {

enum class Signal { kLogs, kTraces };

// Each thread uses its buffers again: the page faults of a fresh one cost more than filling it.
struct Recycle {
  void operator()(char* buffer) const;
};
using Buffer = std::unique_ptr<char[], Recycle>;

struct Request {
  Buffer buffer;
  std::string_view bytes;  // in `buffer`; empty if the events up to the cursor gave no item
  uint64_t items = 0;
  uint64_t cursor = 0;  // the events before it are covered, by this request and earlier ones
};

class Feed {
 public:
  static constexpr size_t kMaxRequestBytes = 1 << 20;

  // The events before `cursor` are read for their open spans, but not sent again. The spans that a
  // gap aborts are sent unless `cursor` is past its end: the gap may be newer than the cursor.
  Feed(const std::string& run_path, const std::string& stream, Signal signal, uint64_t cursor);

  // Nothing if there is nothing new.
  std::optional<Request> next();
  // Whether the latest next() left nothing behind. Asking it again would cost system calls.
  bool caught_up() const { return at_end_ && ready_.empty(); }
  bool ended() const { return pass_.ended() && ready_.empty() && items_ == 0; }

  // How many events had left the journal before their turn, since this was last asked.
  uint64_t take_skipped();

  void on_chunk();
  void on_event(const Event& event, const spans::Span* span);
  void on_sample(const Event& event);
  void on_span(const spans::Span& span, const spans::Ending& ending);

 private:
  void add_log_record(const Event& event, const spans::Span* span);
  void add_hyperpod_record(const Event& event, const spans::Span* span);
  char* room();
  void begin_request();
  void seal(uint64_t cursor);

  spans::Pass<Feed> pass_;
  Source source_;
  const Signal signal_;
  const uint64_t first_;
  uint64_t first_span_ = UINT64_MAX;  // `first_`, if spans are sent
  uint64_t covered_;
  uint64_t accounted_ = 0;  // events from `first_` on that were read, or reported as skipped
  std::optional<journal::State> state_;
  spans::StateChanges state_changes_;
  std::string resource_;
  std::optional<HyperPodWire> hyperpod_;
  Buffer buffer_;          // only while there are items, so an idle feed is small
  char* begin_ = nullptr;  // of the items, with room before them for the envelope
  char* out_ = nullptr;
  char* limit_ = nullptr;
  uint64_t items_ = 0;
  std::deque<Request> ready_;
  bool at_end_ = false;
};

}  // namespace stepring::otlp
