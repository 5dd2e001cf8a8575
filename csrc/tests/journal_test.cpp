#include <fstream>
#include <random>

#include "base/crc32c.h"
#include "journal/writer.h"
#include "tests/support/check.h"
#include "tests/support/kept.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

const About kAbout{{"service.instance.id", "7f3a"}, {"stepring.run", "resnet"}};

struct Journal {
  explicit Journal(uint64_t max_bytes = 1 << 30) : writer(stream_path, kAbout, max_bytes) {
    encoder.begin(time_ns);
  }

  void add(const Event& event) {
    encoder.add(event, index.names());
    if (encoder.full()) end_chunk();
  }

  void end_chunk() {
    append(encoder.finish(count, state));
    count += encoder.count();
    encoder.begin(time_ns);
  }

  void append(std::string_view chunk) {
    end = writer.prepare(end, chunk.size());
    writer.append(chunk);
  }

  // Events whose step is their number, in chunks of their own.
  void write_counted(int events, size_t text_bytes = 0) {
    AttributeBuilder attributes;
    if (text_bytes > 0) attributes.add_text(name::kTrueName, std::string(text_bytes, 'x'));
    for (int i = 0; i < events; ++i) {
      add({.time_ns = time_ns += 1000,
           .step = static_cast<int64_t>(count + encoder.count()),
           .name = *index.intern("TICK", false),
           .attributes = attributes.bytes()});
    }
    end_chunk();
  }

  uint64_t bytes() const {
    uint64_t total = 0;
    for (const auto& file : std::filesystem::directory_iterator(stream_path)) {
      total += file.file_size();
    }
    return total;
  }

  std::string first_segment() const {
    std::ifstream file(journal::segment_path(stream_path, 0), std::ios::binary);
    return (std::ostringstream() << file.rdbuf()).str();
  }

  void replace_first_segment(std::string_view contents) const {
    std::ofstream(journal::segment_path(stream_path, 0), std::ios::binary) << contents;
  }

  Scratch run;
  std::string stream_path = journal::stream_path(run.path(), kStream);
  journal::Writer writer;
  journal::ChunkEncoder encoder;
  journal::Position end;
  journal::State state;
  NameIndex index;
  uint64_t count = 0;
  int64_t time_ns = 1'700'000'000 * kSecond;
};

// An About chunk and four of five events each, and the offset at which each begins.
struct SmallJournal : Journal {
  SmallJournal() {
    for (int chunk = 0; chunk < 4; ++chunk) write_counted(5, 3);
    whole = first_segment();
    for (size_t at = 0; at < whole.size();) {
      at += sizeof(journal::ChunkHeader) + load<journal::ChunkHeader>(&whole[at]).payload_size;
      starts.push_back(at);
    }
    CHECK_EQ(starts.size(), 6);
  }

  size_t chunk_of(size_t offset) const {
    return static_cast<size_t>(std::ranges::upper_bound(starts, offset) - starts.begin()) - 1;
  }

  std::string whole;
  std::vector<size_t> starts{0};
};

TEST(every_kind_of_event_comes_back_as_it_was_written) {
  Journal journal;
  journal.state = {.skew_ms = -3, .rank = 70'000, .flags = kChild, .losses = {1, 0, UINT64_MAX}};
  std::mt19937_64 random(1);
  const auto some_name = [&] {
    return *journal.index.intern(std::to_string(random() % 300), true);
  };
  std::vector<Kept> written;
  Event event;
  for (int64_t i = 0; i < 20'000; ++i) {
    AttributeBuilder attributes;
    if (random() % 4 == 0) {
      attributes.add_bool(some_name(), random() % 2 == 0);
      attributes.add_integer(some_name(), static_cast<int64_t>(random()));
      attributes.add_float(some_name(), std::bit_cast<double>(random()));
      attributes.add_text(some_name(), "größe" + std::string(random() % 200, '.'));
    }
    const int64_t steps[] = {kNoStep, 0, kMaxStep, i / 8, i, event.step};
    const int64_t times[] = {INT64_MIN, INT64_MAX, event.time_ns, journal.time_ns + i};
    event.step = steps[random() % std::size(steps)];
    event.time_ns = times[random() % std::size(times)];
    if (random() % 10 == 0) event.track = random() % 2 * random();
    event.span_id = random() % 2 * random();
    event.name = random() % 2 ? some_name() : static_cast<NameId>(random() % name::kBuiltInCount);
    event.kind = static_cast<Kind>(random() % 4);
    event.status = static_cast<Status>(event.kind == Kind::kSample ? 0 : random() % 4);
    event.attributes = attributes.bytes();
    journal.add(event);
    written.emplace_back(event);
  }
  journal.end_chunk();

  Follower read(journal.run.path());
  CHECK(read.catch_up().events == written);
  CHECK_EQ(read.sequences.back(), written.size() - 1);
  CHECK(read.reader.about() == kAbout);
  CHECK(read.reader.state().same_facts(journal.state));
  CHECK_EQ(read.reader.state().skew_ms, -3);
  for (const Kept& each : written) {
    CHECK_EQ(read.reader.names()[each.name], journal.index.names()[each.name]);
  }
}

TEST(attributes_keep_their_types_and_values) {
  AttributeBuilder builder;
  CHECK(builder.add_bool(1, true) && builder.add_integer(2, INT64_MIN));
  CHECK(builder.add_float(3, 0.25) && builder.add_text(4, "größe"));
  CHECK(!builder.add_bool(1, false));
  CHECK(find_attribute(builder.bytes(), 1).value().type == Type::kTrue);
  CHECK_EQ(find_attribute(builder.bytes(), 2).value().integer, INT64_MIN);
  CHECK_EQ(find_attribute(builder.bytes(), 3).value().real, 0.25);
  CHECK_EQ(find_attribute(builder.bytes(), 4).value().text, "größe");
}

TEST(a_plain_event_takes_at_most_8_bytes_with_all_framing) {
  for (const int64_t gap_ns : {int64_t{50}, kMillisecond, 10 * kSecond}) {
    Journal journal;
    for (int64_t step = 0; step < 5000; ++step) {
      for (const NameId name : {name::kData, name::kBatch, name::kForward, name::kBackward}) {
        for (const Kind kind : {Kind::kStart, Kind::kEnd}) {
          journal.add({.time_ns = journal.time_ns += gap_ns,
                       .step = kind == Kind::kStart ? 1'000'000 + step : kNoStep,
                       .track = 4321,
                       .name = name,
                       .kind = kind,
                       .attributes = {}});
        }
      }
    }
    journal.end_chunk();
    CHECK_EQ(Follower(journal.run.path()).catch_up().events.size(), 40'000);
    CHECK(journal.bytes() <= 8 * 40'000);
  }
}

TEST(a_reader_follows_a_file_that_grows_a_byte_at_a_time) {
  SmallJournal journal;
  Follower read(journal.run.path());
  for (size_t size = 0; size <= journal.whole.size(); ++size) {
    journal.replace_first_segment(journal.whole.substr(0, size));
    CHECK_EQ(read.catch_up().events.size(), 5 * (std::max<size_t>(journal.chunk_of(size), 1) - 1));
  }
  CHECK(counts_up(read.events));
  CHECK_EQ(read.reader.skipped_bytes() + read.reader.trailing_bytes(), 0);
}

TEST(a_reader_follows_a_writer_in_another_thread_across_segments) {
  Journal journal(4 << 20);
  Follower read(journal.run.path());
  std::atomic<bool> done = false;
  std::jthread writing([&] {
    for (int chunk = 0; chunk < 600; ++chunk) journal.write_counted(1 + chunk % 40, 200);
    done = true;
  });
  while (!done) read.catch_up();
  read.catch_up();
  CHECK(journal.end.segment > 5);
  CHECK_EQ(read.events.size(), journal.count);
  CHECK(counts_up(read.events));
  CHECK_EQ(read.reader.skipped_bytes(), 0);
}

TEST(a_segment_stays_final_when_its_writer_dies_having_begun_the_next) {
  Journal journal(2 << 20);
  journal.write_counted(100, 1000);
  CHECK_EQ(journal.writer.prepare(journal.end, journal::kTargetPayloadBytes).segment, 1);
  Follower read(journal.run.path());
  read.catch_up();

  journal.writer = journal::Writer(journal.stream_path, kAbout, 2 << 20);
  journal.write_counted(5);  // would fit in the first segment
  CHECK_EQ(read.catch_up().events.size(), 105);
}

TEST(the_size_stays_in_bounds_and_keeps_the_first_and_the_latest_events) {
  for (const uint64_t max_bytes : {1u << 20, 3u << 20}) {
    Journal journal(max_bytes);
    for (int chunk = 0; chunk < 300; ++chunk) {
      journal.write_counted(1 + chunk % 50, 1000);
      CHECK(journal.bytes() <= max_bytes);
    }
    CHECK(journal.bytes() > max_bytes / 2);

    Follower read(journal.run.path());
    CHECK_EQ(read.catch_up().events.front().step, 0);
    CHECK_EQ(read.events.back().step, journal.count - 1);
    CHECK_EQ(read.gaps, 1);
    CHECK_EQ(read.reader.trimmed_events(), journal.count - read.events.size());
    CHECK_EQ(read.reader.missing_events(), 0);
  }
}

TEST(segments_that_cannot_be_folded_stay_until_they_can_or_the_size_has_doubled) {
  constexpr uint64_t kBound = 1 << 20;
  Journal journal(kBound);
  bool works = false;
  journal.writer = journal::Writer(journal.stream_path, kAbout, kBound, 0, [&](uint64_t) {
    if (!works) throw std::system_error(EDQUOT, std::generic_category());
  });
  const auto write = [&](int chunks) {
    for (int chunk = 0; chunk < chunks; ++chunk) journal.write_counted(40, 1000);
    return journal.bytes();
  };
  CHECK(write(40) > kBound);
  CHECK_EQ(Follower(journal.run.path()).catch_up().events.size(), journal.count);
  works = true;
  CHECK(write(3) <= kBound);
  CHECK_EQ(journal.writer.trim_error(), 0);
  works = false;
  for (int round = 0; round < 80; ++round) CHECK(write(1) <= 2 * kBound);
  CHECK_EQ(journal.writer.trim_error(), EDQUOT);
}

TEST(a_follower_that_falls_behind_the_size_bound_counts_the_gaps_as_trimmed) {
  Journal journal(1 << 20);
  Follower read(journal.run.path());
  for (const int chunks : {1, 60, 5, 60, 5}) {
    for (int chunk = 0; chunk < chunks; ++chunk) journal.write_counted(40, 1000);
    CHECK_EQ(read.catch_up().reader.missing_events(), 0);
    CHECK_EQ(read.reader.trimmed_events(), journal.count - read.events.size());
  }
  CHECK_EQ(read.gaps, 2);
}

TEST(a_file_cut_at_any_byte_gives_all_whole_chunks_and_says_what_is_left) {
  SmallJournal journal;
  for (size_t size = 0; size <= journal.whole.size(); ++size) {
    note("cut at " + std::to_string(size));
    journal.replace_first_segment(journal.whole.substr(0, size));
    const size_t chunk = journal.chunk_of(size);
    Follower read(journal.run.path());
    CHECK_EQ(read.catch_up().events.size(), chunk == 0 ? 0 : 5 * (chunk - 1));
    CHECK(counts_up(read.events));
    CHECK_EQ(read.reader.trailing_bytes(), size - journal.starts[chunk]);
    CHECK_EQ(read.reader.skipped_bytes(), 0);
  }
}

TEST(damage_at_any_byte_costs_only_its_chunk_and_is_counted) {
  SmallJournal journal;
  const std::vector<Kept> all = Follower(journal.run.path()).catch_up().events;
  for (size_t at = 0; at < journal.whole.size(); ++at) {
    for (const char flip : {'\x01', '\x80', '\xff'}) {
      note("damage at " + std::to_string(at));
      std::string damaged = journal.whole;
      damaged[at] ^= flip;
      journal.replace_first_segment(damaged);
      const size_t chunk = journal.chunk_of(at);
      std::vector<Kept> intact = all;
      std::erase_if(intact,
                    [&](const Kept& each) { return std::cmp_equal(each.step / 5 + 1, chunk); });

      Follower read(journal.run.path());
      CHECK(read.catch_up().events == intact);
      CHECK_EQ(read.reader.names()[read.events[0].name], "TICK");
      const size_t size = journal.starts[chunk + 1] - journal.starts[chunk];
      const bool last = chunk == 4;
      CHECK_EQ(read.reader.skipped_bytes(), last ? 0 : size);
      CHECK_EQ(read.reader.trailing_bytes(), last ? size : 0);
      CHECK_EQ(read.reader.missing_events(), chunk == 0 || last ? 0 : 5);
    }
  }
}

TEST(a_lost_segment_counts_as_missing_and_not_as_trimmed) {
  Journal journal(2 << 20);
  while (journal.end.segment < 3) journal.write_counted(40, 1000);
  std::filesystem::remove(journal::segment_path(journal.stream_path, 1));
  Follower read(journal.run.path());
  CHECK_EQ(read.catch_up().gaps, 1);
  CHECK_EQ(read.reader.missing_events(), journal.count - read.events.size());
  CHECK_EQ(read.reader.trimmed_events(), 0);
}

TEST(a_repeated_chunk_is_read_once) {
  SmallJournal journal;
  const std::string last = journal.whole.substr(journal.starts[4]);
  journal.append(last);
  Follower read(journal.run.path());
  CHECK_EQ(read.catch_up().events.size(), 20);
  CHECK_EQ(read.reader.skipped_bytes(), last.size());
}

TEST(a_chunk_of_an_unknown_type_is_passed_over) {
  Journal journal;
  journal.write_counted(5);
  journal.append(journal::frame_chunk(journal::ChunkType{99}, "of a later release"));
  journal.write_counted(5);
  Follower read(journal.run.path());
  CHECK_EQ(read.catch_up().events.size(), 10);
  CHECK_EQ(read.reader.skipped_bytes(), 0);
}

TEST(a_later_version_is_refused) {
  Journal journal;
  std::string chunk = journal::frame_chunk(journal::ChunkType::kEvents, "");
  chunk[offsetof(journal::ChunkHeader, version)] = journal::kVersion + 1;
  put_fixed(&chunk[14], static_cast<uint16_t>(crc32c(chunk.substr(0, 14))));
  journal.append(chunk);
  CHECK(throws<journal::NewerFormat>([&] { Follower(journal.run.path()).catch_up(); }));
}

TEST(a_malformed_payload_gives_only_valid_events) {
  SmallJournal journal;
  const std::string payload =
      journal.whole.substr(journal.starts[4] + sizeof(journal::ChunkHeader));
  std::mt19937 random(1);
  int cut_short = 0;
  for (int round = 0; round < 5000; ++round) {
    // Of the exact size, so that AddressSanitizer sees a read past the end.
    std::vector<char> bytes(payload.begin(), payload.end() - round % 8);
    for (int i = 0; i < 3; ++i) bytes[random() % bytes.size()] = static_cast<char>(random());
    Names names;
    journal::ChunkDecoder decoder({bytes.data(), bytes.size()});
    cut_short += decoder.decode(names, [&](const Event& event) {
      CHECK(names.knows(event.name) && valid_attributes(event.attributes, names));
      CHECK(event.step >= kNoStep && event.step <= kMaxStep);
    }) < 5;
  }
  CHECK(cut_short > 1000);
}

}  // namespace
}  // namespace stepring::tests
