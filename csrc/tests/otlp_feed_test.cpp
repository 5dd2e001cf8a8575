#include "journal/writer.h"
#include "otlp/feed.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

using namespace name;
using otlp::Signal;

constexpr Kind kStart = Kind::kStart, kEnd = Kind::kEnd;

struct Stream {
  void chunk(uint64_t first, std::initializer_list<std::pair<Kind, NameId>> events,
             Status status = Status::kOk) {
    journal::ChunkEncoder encoder;
    Event event;
    event.status = status;
    for (const auto& [kind, id] : events) {
      event.kind = kind;
      event.name = id;
      encoder.add(event, Names());
    }
    const std::string_view bytes = encoder.finish(first, state);
    end = writer.prepare(end, bytes.size());
    writer.append(bytes);
  }

  otlp::Feed feed(Signal signal, uint64_t cursor) const {
    return {run.path(), "a1", signal, cursor};
  }

  uint64_t spans_from(uint64_t cursor) const {
    otlp::Feed traces = feed(Signal::kTraces, cursor);
    uint64_t items = 0;
    while (const auto request = traces.next()) items += request->items;
    return items;
  }

  Scratch run;
  journal::Writer writer{journal::stream_path(run.path(), "a1"), {}, 1 << 30};
  journal::Position end;
  journal::State state;
};

TEST(a_cursor_anywhere_on_a_gap_still_gives_the_spans_that_it_aborts) {
  Stream stream;
  stream.chunk(0, {{kStart, kBatch}, {kStart, kForward}});
  stream.chunk(5, {{kStart, kData}, {kEnd, kData}});
  for (uint64_t cursor = 0; cursor <= 5; ++cursor) {
    note("cursor " + std::to_string(cursor));
    CHECK_EQ(stream.spans_from(cursor), 3);
  }
  CHECK_EQ(stream.spans_from(6), 1);
  CHECK_EQ(stream.spans_from(7), 0);
}

TEST(a_cursor_after_a_sample_still_gives_the_spans_that_the_next_event_aborts) {
  Stream stream;
  stream.chunk(0, {{kStart, kBatch}, {kStart, kForward}, {Kind::kSample, kData}});
  stream.chunk(3, {{kEnd, kBatch}});
  CHECK_EQ(stream.spans_from(3), 2);
}

TEST(a_span_that_its_own_end_calls_aborted_is_not_sent_again) {
  Stream stream;
  stream.chunk(0, {{kStart, kBatch}});
  stream.chunk(1, {{kEnd, kBatch}}, Status::kAborted);
  CHECK_EQ(stream.spans_from(1), 1);
  CHECK_EQ(stream.spans_from(2), 0);
}

TEST(a_request_cut_short_by_a_new_rank_covers_all_its_events) {
  Stream stream;
  stream.chunk(0, {{kStart, kBatch}, {kEnd, kBatch}});
  stream.state.rank = 1;
  stream.chunk(2, {{kStart, kBatch}});
  CHECK_EQ(stream.feed(Signal::kLogs, 0).next().value().cursor, 2);
}

TEST(missing_events_count_as_skipped_and_samples_do_not) {
  Stream stream;
  stream.chunk(0, {{Kind::kSample, kData}});
  stream.chunk(4, {{kStart, kBatch}});
  otlp::Feed logs = stream.feed(Signal::kLogs, 0);
  while (logs.next()) {
  }
  CHECK_EQ(logs.take_skipped(), 3);
}

}  // namespace
}  // namespace stepring::tests
