#include <cmath>
#include <fstream>

#include "journal/appender.h"
#include "samples/fold.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

// One flusher's readings of one counter. Times are seconds.
struct Meter {
  Meter(const Scratch& scratch, const std::string& name, uint64_t max_bytes = 1 << 30)
      : out(scratch.path(), name, {{".longest_gap_ns", "5000000000"}}, max_bytes),
        stream(scratch.path(), name) {
    AttributeBuilder fields;
    fields.add_text(*out.key("name"), "energy");
    fields.add_text(*out.key("kind"), "counter");
    out.add("METRIC", {}, fields);
  }

  void reads(int64_t from, const std::vector<double>& values, Track track = 0) {
    for (const double value : values) {
      AttributeBuilder fields;
      fields.add_text(*out.key("gpu_uuid"), "GPU-1");
      fields.add_float(*out.key("energy"), value);
      Event event;
      event.kind = Kind::kSample;
      event.time_ns = from++ * kSecond;
      event.track = track;
      out.add("gpu", event, fields);
      out.commit(0);
    }
  }

  journal::Appender out;
  samples::Stream stream;
};

samples::Tally tally(const std::vector<Meter*>& meters, double start, double end) {
  std::vector<samples::Placed> placed;
  for (Meter* meter : meters) {
    meter->stream.update();
    placed.push_back({&meter->stream, 0});
  }
  const auto devices = samples::fold(placed, {std::llround(start * 1e9), std::llround(end * 1e9)});
  CHECK_EQ(devices.size(), 1);
  return devices[0].series.at("energy").tallies[0];
}

std::vector<double> rising(size_t count) {
  std::vector<double> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<double>(i);
  return values;
}

TEST(a_rise_is_shared_out_by_time) {
  const Scratch scratch;
  Meter meter(scratch, "a");
  meter.reads(10, {100, 110, 130});
  CHECK_EQ(std::lround(tally({&meter}, 10.5, 11.5).amount), 15);
  CHECK_EQ(std::lround(tally({&meter}, 0, 99).most), 20);
}

TEST(a_reset_a_bad_reading_a_silence_and_a_new_track_are_gaps) {
  const Scratch scratch;
  Meter meter(scratch, "a");
  meter.reads(0, {500, 501, 0, 503, 504, 7, 8, NAN});
  meter.reads(20, {900, 901});
  meter.reads(22, {5000, 5001}, 1);
  const samples::Tally all = tally({&meter}, 0, 99);
  CHECK_EQ(std::lround(all.amount), 5);
  CHECK_EQ(std::lround(all.covered_s), 5);
  CHECK_EQ(std::lround(all.most), 1);
}

TEST(streams_that_overlap_count_once) {
  const Scratch scratch;
  Meter first(scratch, "b"), second(scratch, "a");
  first.reads(0, rising(11));
  second.reads(5, rising(11));
  CHECK_EQ(std::lround(tally({&second, &first}, 0, 99).amount), 15);
}

TEST(any_stretch_of_a_growing_stream_can_be_read_past_damage) {
  const Scratch scratch;
  Meter meter(scratch, "a");
  meter.reads(0, rising(5000));
  std::fstream(journal::segment_path(journal::stream_path(scratch.path(), "a"), 0))
      .seekp(2000)
      .write("damage", 6);
  CHECK_EQ(std::lround(tally({&meter}, 4000, 4100).amount), 100);
  meter.reads(5000, {5000, 5001});
  CHECK_EQ(std::lround(tally({&meter}, 50, 9999).amount), 4951);
}

TEST(what_was_trimmed_is_a_gap) {
  const Scratch scratch;
  Meter meter(scratch, "a", 512 << 10);
  meter.reads(0, rising(20'000));
  const samples::Tally all = tally({&meter}, 0, 99'999);
  CHECK(all.covered_s > 1000 && all.covered_s < 10'000);
  CHECK_EQ(std::lround(all.amount), std::lround(all.covered_s));
}

}  // namespace
}  // namespace stepring::tests
