#include <random>

#include "journal/appender.h"
#include "spans/folder.h"
#include "spans/summary.h"
#include "spans/timeline.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

constexpr int64_t kSteps = 60;

// Each Appender begins a segment, so with no room nearly all are folded.
void write_stream(const std::string& run_path) {
  for (int64_t first = 0; first < kSteps; first += 10) {
    journal::Appender out(run_path, "a", {}, 1, spans::folder(run_path, "a"));
    const auto add = [&](std::string_view name, int64_t time_ns) {
      AttributeBuilder fields;
      fields.add_text(*out.key("note"), name);
      Event event;
      event.time_ns = time_ns;
      out.add(name, event, fields);
    };
    if (first == 0) add("all_START", 1);
    for (int64_t step = first; step < first + 10; ++step) {
      add("BATCH_START", 100 * step + 10);
      add("EXCEPTION_DETECTED", 100 * step + 20);
      add("BATCH_END", 100 * step + 90);
    }
    if (first + 10 == kSteps) add("all_END", 100 * kSteps + 1);
    out.commit(0);
  }
}

TEST(a_span_that_is_open_across_the_folded_events_is_whole) {
  const Scratch scratch;
  write_stream(scratch.path());
  spans::Summary summary(scratch.path(), "a");
  summary.update();
  CHECK(summary.folded().has_value());
  CHECK_EQ(summary.totals()[name::kBatch].ok.count(), kSteps);
  CHECK_EQ(summary.totals().back().ok.total(), 100 * kSteps);
}

TEST(a_reader_may_rest_just_after_the_totals_while_their_last_segment_is_still_there) {
  const Scratch scratch;
  write_stream(scratch.path());
  const std::string path = journal::stream_path(scratch.path(), "a");
  spans::folder(scratch.path(), "a")(journal::list_segments(path).end()[-2]);
  spans::Summary summary(scratch.path(), "a");
  while (summary.update(1)) {
  }
  CHECK_EQ(summary.pass().reader().skipped_bytes(), 0);
  CHECK_EQ(summary.totals()[name::kBatch].ok.count(), kSteps);
}

TEST(fields_of_a_later_release_are_skipped) {
  const Scratch scratch;
  write_stream(scratch.path());
  const std::string path = journal::stream_path(scratch.path(), "a");
  spans::Totals totals = spans::read_totals(path).value();
  protobuf::append_number(totals.summary, 900, 7);
  protobuf::append_bytes(totals.timeline, 901, "anything");
  spans::write_totals(path, totals);
  spans::Summary summary(scratch.path(), "a");
  summary.update();
  CHECK_EQ(summary.totals()[name::kBatch].ok.count(), kSteps);
  CHECK_EQ(summary.skipped_bytes(), 0);
}

TEST(totals_with_either_state_unsound_are_reported) {
  for (const auto state : {&spans::Totals::summary, &spans::Totals::timeline}) {
    const Scratch scratch;
    write_stream(scratch.path());
    const std::string path = journal::stream_path(scratch.path(), "a");
    spans::Totals totals = spans::read_totals(path).value();
    (totals.*state).pop_back();
    spans::write_totals(path, totals);
    spans::Summary summary(scratch.path(), "a");
    summary.update();
    CHECK_EQ(summary.skipped_bytes(), std::filesystem::file_size(journal::totals_path(path)));
    CHECK(summary.pass().reader().trimmed_events() > 0 && !summary.folded());
  }
}

// With sound checksums, which is what the sanitizers are here to watch.
TEST(a_state_with_changed_bytes_is_refused_or_is_safe_to_use) {
  const Scratch scratch;
  write_stream(scratch.path());
  const std::string path = journal::stream_path(scratch.path(), "a");
  const spans::Totals sound = spans::read_totals(path).value();
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    spans::Totals totals = sound;
    for (std::string* state : {&totals.summary, &totals.timeline}) {
      (*state)[random() % state->size()] = static_cast<char>(random());
    }
    spans::write_totals(path, totals);
    spans::Summary summary(scratch.path(), "a");
    summary.update();
    for (const spans::NameTotals& each : summary.totals()) {
      if (each.ok.count() > 0) CHECK(each.ok.quantile(0.5) <= each.ok.most());
    }
    spans::Timeline(scratch.path(), "a", 3000, 25).update(UINT64_MAX);
    refused += summary.pass().reader().trimmed_events() > 0;
  }
  CHECK(refused > 0 && refused < 400);
}

}  // namespace
}  // namespace stepring::tests
