#include "spans/pairer.h"

#include <map>
#include <random>

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

using namespace name;

// Each event is dated by its number, from 1.
struct Script {
  void add(Kind kind, NameId name, int64_t step = kNoStep, Status status = Status::kOk) {
    ++now;
    pairer.add({.time_ns = now,
                .step = step,
                .track = track,
                .sequence = static_cast<uint64_t>(now),
                .span_id = std::exchange(span_id, 0),
                .name = name,
                .kind = kind,
                .status = status,
                .attributes = std::exchange(attributes, {})});
  }
  Script& start(NameId name, int64_t step = kNoStep) {
    return add(Kind::kStart, name, step), *this;
  }
  Script& end(NameId name, int64_t step = kNoStep, Status status = Status::kOk) {
    return add(Kind::kEnd, name, step, status), *this;
  }
  Script& emit(NameId name) { return add(Kind::kInstant, name), *this; }
  Script& on(Track other) { return track = other, *this; }

  // These two hold for the next event.
  Script& id(uint64_t given) { return span_id = given, *this; }
  Script& with(const AttributeBuilder& given) { return attributes = given.bytes(), *this; }

  void on_event(const Event&, const spans::Span* span) { ids.push_back(span ? span->id : 0); }
  void on_span(const spans::Span& span, const spans::Ending& ending) {
    finished.push_back(span);
    CHECK(ending.time_ns >= span.start_ns);
    std::ostringstream out;
    out << (text.empty() ? "" : ", ") << kBuiltInNames.at(span.name) << ' ' << span.start_ns << '-'
        << ending.time_ns << ' ' << kStatusNames[static_cast<size_t>(ending.status)];
    text += out.str();
  }

  spans::Pairer pairer{*this};
  int64_t now = 0;
  Track track = 1;
  uint64_t span_id = 0;
  std::string_view attributes;

  std::vector<uint64_t> ids;  // of each event's span
  std::vector<spans::Span> finished;
  std::string text;
};

TEST(nested_spans_know_their_parents_and_their_events_know_them) {
  Script s;
  s.start(kBatch, 3).start(kForward, 3).emit(kCheckpointSaved);
  s.end(kForward, kNoStep, Status::kFailed).end(kBatch).emit(kCheckpointSaved);
  CHECK_EQ(s.text, "FORWARD 2-4 failed, BATCH 1-5 ok");
  const uint64_t inner = s.finished[0].id;
  const uint64_t outer = s.finished[1].id;
  CHECK(inner != outer && s.ids == std::vector<uint64_t>{outer, inner, inner, inner, outer, 0});
  CHECK_EQ(s.finished[0].parent_id, outer);
  CHECK_EQ(s.finished[0].parent_step, 3);
  CHECK_EQ(s.finished[1].parent_id, 0);
}

TEST(ids_repeat_for_one_process_and_differ_between_processes) {
  const auto id_in = [](std::string_view process) {
    Script s;
    s.pairer.set_process(process);
    return s.start(kBatch).ids[0];
  };
  CHECK(id_in("7f3a") == id_in("7f3a") && id_in("7f3a") != id_in("7f3b"));
}

TEST(a_span_nested_in_itself_ends_from_the_inside) {
  CHECK_EQ(Script().start(kData).start(kData).end(kData).end(kData).text,
           "DATA 2-3 ok, DATA 1-4 ok");
}

TEST(an_enclosing_span_aborts_what_is_left_open_and_the_late_end_ends_nothing) {
  Script s;
  s.on(2).start(kForward).on(1).start(kBatch).start(kForward).end(kBatch).end(kForward);
  CHECK_EQ(s.text, "FORWARD 3-4 aborted, BATCH 2-4 ok");
  CHECK_EQ(s.pairer.unpaired_ends(), 1);
}

TEST(an_end_is_no_longer_late_once_its_track_has_come_round_again) {
  for (const NameId again : {kBatch, kData}) {
    Script s;
    s.on(1).start(kBatch).start(kData).end(kBatch).start(again).end(again).text.clear();
    CHECK_EQ(s.on(2).start(kData).on(1).end(kData).text, "DATA 6-7 ok");
  }
}

TEST(an_end_that_was_lost_in_a_gap_is_not_awaited_for_ever) {
  Script s;
  s.on(1).start(kEpoch).start(kBatch).start(kData).pairer.abort_all();
  s.start(kBatch).text.clear();
  CHECK_EQ(s.on(2).start(kData).on(1).end(kData).text, "DATA 5-6 ok");
}

TEST(an_end_stays_late_while_other_spans_and_other_tracks_go_on) {
  Script s;
  s.on(1).start(kBatch).start(kData).end(kBatch).start(kForward);
  s.on(2).start(kBatch).start(kData).text.clear();
  CHECK_EQ(s.on(1).end(kData).text, "");
}

TEST(tracks_nest_apart) {
  Script s;
  s.on(1).start(kData).on(2).start(kData).on(1).end(kData).on(2).end(kData);
  CHECK_EQ(s.text, "DATA 1-3 ok, DATA 2-4 ok");
  CHECK_EQ(s.finished[1].parent_id, 0);
}

TEST(an_end_from_another_track_takes_its_step_else_the_oldest_and_aborts_nothing) {
  Script s;
  s.on(1).start(kData, 1).start(kForward).on(2).start(kData, 2).on(3).start(kData, 3);
  s.on(4).end(kData, 3).end(kData).on(1).end(kForward);
  CHECK_EQ(s.text, "DATA 4-5 ok, DATA 1-6 ok, FORWARD 2-7 ok");
}

TEST(events_with_ids_of_their_own_pair_by_id) {
  Script s;
  s.on(0).id(11).start(kData).id(22).start(kData);
  s.id(33).end(kData).id(11).end(kData).id(22).end(kData);
  CHECK_EQ(s.text, "DATA 1-4 ok, DATA 2-5 ok");
  CHECK(s.ids == std::vector<uint64_t>{11, 22, 0, 11, 22});
}

TEST(the_end_of_the_process_aborts_every_track) {
  Script s;
  s.start(kBatch).start(kForward).on(2).start(kData).emit(kProcessLost);
  CHECK_EQ(s.text, "FORWARD 2-4 aborted, BATCH 1-4 aborted, DATA 3-4 aborted");
}

TEST(a_span_that_ends_before_it_began_is_empty_and_counted) {
  Script s;
  s.now = 10;
  s.start(kData).now = 0;
  CHECK_EQ(s.end(kData).text, "DATA 11-11 ok");
  CHECK_EQ(s.pairer.backward_spans(), 1);
}

TEST(the_background_part_of_a_checkpoint_outlives_enclosing_spans) {
  Script s;
  s.start(kEpoch).start(kCheckpoint, 5).end(kCheckpointSync).end(kEpoch);
  s.on(2).end(kCheckpointAsync);
  CHECK_EQ(s.text, "CHECKPOINT 2-3 ok, EPOCH 1-4 ok, CHECKPOINT_ASYNC 3-5 ok");
  CHECK_EQ(s.finished[2].parent_id, s.finished[0].id);
  CHECK_EQ(s.finished[2].step, 5);
}

TEST(background_parts_match_by_step_else_oldest_first) {
  Script s;
  for (const int step : {1, 2, 3}) s.start(kCheckpoint, step).end(kCheckpointSync);
  s.text.clear();
  s.end(kCheckpointAsync, 2).end(kCheckpointAsync).end(kCheckpointAsync).end(kCheckpointAsync);
  CHECK_EQ(s.text, "CHECKPOINT_ASYNC 4-7 ok, CHECKPOINT_ASYNC 2-8 ok, CHECKPOINT_ASYNC 6-9 ok");
  CHECK_EQ(s.pairer.unpaired_ends(), 1);
}

TEST(a_background_part_may_finish_before_training_is_free) {
  Script s;
  s.start(kCheckpoint, 1).on(2).end(kCheckpointAsync, 1).on(1).end(kCheckpointSync);
  CHECK_EQ(s.end(kCheckpointAsync).text, "CHECKPOINT_ASYNC 2-2 ok, CHECKPOINT 1-3 ok");
}

TEST(only_a_promised_background_part_is_aborted_by_a_death) {
  AttributeBuilder promise;
  promise.add_bool(kBackground, true);
  Script s;
  s.start(kCheckpoint).end(kCheckpointSync).start(kCheckpoint).with(promise).end(kCheckpointSync);
  CHECK_EQ(s.emit(kProcessLost).text,
           "CHECKPOINT 1-2 ok, CHECKPOINT 3-4 ok, CHECKPOINT_ASYNC 4-5 aborted");
}

TEST(spans_know_that_they_are_inside_validation) {
  Script s;
  s.start(kValidation).start(kBatch).start(kForward).end(kForward).end(kBatch).end(kValidation);
  s.start(kBatch).end(kBatch);
  CHECK(s.finished[0].in_validation && s.finished[1].in_validation);
  CHECK(!s.finished[2].in_validation && !s.finished[3].in_validation);
}

TEST(global_step_is_that_of_the_latest_batch_else_the_step) {
  AttributeBuilder given;
  given.add_integer(kGlobalStep, 2);
  Script s;
  s.with(given).start(kBatch, 8).start(kForward, 8).end(kForward).end(kBatch);
  s.start(kBatch, 9).end(kBatch);
  CHECK_EQ(s.finished[0].global_step, 2);
  CHECK_EQ(s.finished[2].global_step, 9);
}

TEST(spans_that_never_end_take_bounded_memory) {
  using spans::Pairer;
  const auto open_in = [](const Script& s) {
    size_t open = 0;
    s.pairer.for_each_open([&](const spans::Span&) { ++open; });
    CHECK_EQ(open + s.finished.size(), s.now);
    return open;
  };
  Script deep, wide, background;
  for (size_t i = 0; i < Pairer::kMaxTracks + 10; ++i) wide.on(i).start(kData);
  for (size_t i = 0; i < Pairer::kMaxDepth + 10; ++i) deep.start(kData);
  for (size_t i = 0; i < Pairer::kMaxBackground + 10; ++i) background.start(kCheckpointAsync);
  CHECK_EQ(open_in(wide), Pairer::kMaxTracks);
  CHECK_EQ(open_in(deep), Pairer::kMaxDepth);
  CHECK_EQ(open_in(background), Pairer::kMaxBackground);
}

TEST(in_any_order_of_events_each_start_becomes_exactly_one_span) {
  constexpr NameId kNames[] = {kBatch, kData, kCheckpoint, kCheckpointSync, kCheckpointAsync};
  for (unsigned seed = 0; seed < 200; ++seed) {
    note("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    Script s;
    std::vector<uint64_t> started;
    for (int i = 0; i < 200; ++i) {
      const NameId name = kNames[random() % std::size(kNames)];
      const int64_t step = static_cast<int64_t>(random() % 4) - 1;
      s.on(random() % 4);
      if (random() % 2 == 0) {
        started.push_back(s.start(name, step).ids.back());
      } else {
        s.end(name, step);
      }
    }
    s.emit(kProcessEnd);
    std::map<uint64_t, int> times;
    for (const spans::Span& span : s.finished) CHECK_EQ(++times[span.id], 1);
    for (const uint64_t id : started) CHECK(times.contains(id));
  }
}

}  // namespace
}  // namespace stepring::tests
