// The input is a list of choices, which make decoded event lines and trace lines. Each must be
// accounted for in the journals, and those must export as whole messages and lines.
#include "base/wire.h"
#include "files/event_import.h"
#include "files/perfetto.h"
#include "files/trace_export.h"
#include "files/trace_import.h"
#include "fuzz/target.h"
#include "journal/appender.h"
#include "journal/reader.h"
#include "tests/support/scratch.h"

namespace stepring::fuzz {
namespace {

using namespace files;

constexpr size_t kSortMemory = 8000;  // so that a long input makes several runs
constexpr size_t kMostStreams = 4;    // each costs a folder and a file
constexpr int64_t kLatestNs = (int64_t{1} << 61) - 1;

class Choices {
 public:
  explicit Choices(std::string_view input) : in_(input) {}

  bool done() const { return in_.done(); }
  uint8_t below(size_t limit) { return static_cast<uint8_t>(in_.fixed<uint8_t>() % limit); }
  int64_t time_ns() { return below(16) == 15 ? in_.fixed<int64_t>() & kLatestNs : below(32); }

  // One of the words, or any text that is not empty.
  std::string_view text(std::initializer_list<std::string_view> words) {
    const size_t choice = below(words.size() + 1);
    if (choice < words.size()) return words.begin()[choice];
    const size_t size = in_.fixed<uint8_t>();
    const std::string_view given = in_.bytes(std::min(size, in_.rest().size()));
    return !given.empty() && is_utf8(given) ? given : "\xc3\xa9\n\"";
  }

  void fill(Fields& fields) {
    fields.clear();
    for (int left = below(4); left > 0; --left) {
      const std::string_view key =
          text({"", "name", "value", "step", "epoch", "status", "file", "fhash", "hhash", "dropped",
                "dftracer.cat", "stepring.step", "stepring.status", "stepring.task"});
      Value value{.type = static_cast<Value::Type>(below(Value::kNested + 1))};
      if (value.type == Value::kInteger) value.integer = unzigzag(in_.varint());
      if (value.type == Value::kFloat) value.real = in_.fixed<double>();
      if (value.type >= Value::kText) value.text = text({"1", "open", "aborted", "step"});
      fields.set(key, value);
    }
  }

 private:
  ByteReader in_;
};

uint64_t events_in(const std::string& run_path) {
  struct {
    uint64_t count = 0;
    void on_chunk() {}
    void on_gap() {}
    void on_event(const Event&) { ++count; }
  } visitor;
  for (const std::string& stream : journal::list_streams(run_path)) {
    for (journal::Reader reader(run_path, stream); reader.read(visitor);) {
    }
  }
  return visitor.count;
}

void check_exports(const std::string& run_path) {
  for (const std::string& stream : journal::list_streams(run_path)) {
    const SliceSource source{run_path, stream, -7, 0};
    std::string out;
    const Write write = [&](std::string_view bytes) { out += bytes; };
    const auto hash = [](std::string_view name) { return std::to_string(name.size()); };
    write_trace({1, 0, 0, "host", "{}", hash}, source, write, [](uint64_t) {});
    for (size_t at = 0; at < out.size(); ++at) {
      const bool ends_line = out[at] == '\n' && out[at - 1] == '}' && out[at - 2] == '}';
      REQUIRE(ends_line || (out[at] >= ' ' && out[at] < 0x7f));
    }

    out.clear();
    PerfettoTrace trace(write);
    trace.add_process(0, source, [](uint64_t) {});
    trace.flush();
    std::map<uint64_t, int> depths;  // by track
    const bool whole = protobuf::for_each_field(out, [&](const protobuf::Field& packet) {
      protobuf::for_each_of(packet.bytes, 11, [&](std::string_view event) {
        std::map<uint32_t, uint64_t> numbers;
        REQUIRE(protobuf::for_each_field(
            event, [&](const protobuf::Field& each) { numbers[each.tag >> 3] = each.number; }));
        REQUIRE((depths[numbers[11]] += (numbers[9] == 1) - (numbers[9] == 2)) >= 0);
      });
    });
    REQUIRE(whole);
    for (const auto& [track, depth] : depths) REQUIRE(depth == 0);
  }
}

void import_events(Choices& choose, const std::string& run_path) {
  EventImport lines(+[] {}, kSortMemory);
  uint64_t count = 0, misdated = 0;
  for (EventLine line; !choose.done();) {
    line.name = choose.text({"BATCH_START", "BATCH_END", "A_START", "A_END", "CHECKPOINT_START",
                             "CHECKPOINT_SYNC_END", "CHECKPOINT_ASYNC_START",
                             "CHECKPOINT_ASYNC_END", "PROCESS_START", "PROCESS_END", "METRIC"});
    line.event.time_ns = choose.time_ns();
    line.event.step = choose.below(4) - 1;
    line.event.track = Track{choose.below(2)} << 32 | choose.below(2);
    line.event.span_id = choose.below(4);
    line.event.status = static_cast<Status>(choose.below(4));
    line.process = choose.below(4) == 3 ? std::optional<std::string_view>("p") : std::nullopt;
    line.sample = choose.below(8) == 7;
    line.missing_before = choose.below(16) == 15;
    choose.fill(line.attributes);
    lines.add(line, {0, static_cast<int64_t>(++count)});
  }
  lines.leave_out_misdated([&](EventImport::Place) { ++misdated; });
  std::optional<journal::Appender> appender;
  uint64_t opened = 0, definitions = 0;
  lines.write({
      .open = [&](const EventImport::Source&, uint64_t, const About& about) -> journal::Appender& {
        return appender.emplace(run_path, std::to_string(++opened % kMostStreams), about, 1 << 30);
      },
      .unit_and_kind =
          [&](std::string_view) {
            ++definitions;
            return std::pair<std::string, std::string>("", "gauge");
          },
      .number_in =
          [](std::string_view text) { return text == "1" ? 1.0 : std::optional<double>(); },
  });
  const EventImport::Counts& counts = lines.counts();
  REQUIRE(counts.events + counts.samples + counts.doubled + misdated == count);
  REQUIRE(events_in(run_path) == counts.events + counts.samples + definitions);
}

void import_trace(Choices& choose, const std::string& run_path) {
  TraceImport lines(std::make_shared<TraceWords>(), +[] {}, kSortMemory);
  const auto spans = std::make_shared<TraceSpans>();
  spans->exported = choose.below(2) == 1;
  for (const char* host : {"name:", "hash:1"}) lines.follow(host, 1, 0, spans);
  uint64_t slices = 0, misdated = 0;
  while (!choose.done()) {
    TraceLine line;
    line.pid = 1;
    line.slice.name = choose.text({"compute", "train", "loop.iter", "epoch.block", "start", "FH",
                                   "PROCESS", "CHECKPOINT_ASYNC"});
    line.category = choose.text({"compute", "pipeline", "dftracer", "stepring"});
    line.is_metadata = line.slice.name == "FH";
    line.slice.outcome = choose.below(4) == 3 ? Outcome::kSingle : Outcome::kOk;
    line.slice.start_ns = choose.time_ns();
    line.slice.end_ns = line.slice.start_ns + (line.slice.is_span() ? choose.time_ns() : 0);
    line.slice.track = choose.below(2);
    choose.fill(line.slice.attributes);
    slices += lines.take(line) && !line.is_metadata;
  }
  journal::Appender appender(run_path, "0", {}, 1 << 30);
  const TraceImport::Output output{appender, [](int64_t) {}, [&](const Slice&) { ++misdated; }};
  const uint64_t doubled = lines.write(0, *spans, lines.middle_ns({}), output);
  const uint64_t kept = slices - doubled - misdated;
  spans->write_ends(appender, INT64_MAX);
  appender.commit(0);
  REQUIRE(kept <= appender.cursor() && appender.cursor() <= 2 * kept);
  REQUIRE(events_in(run_path) == appender.cursor());
}

}  // namespace

std::vector<std::string> seeds() {
  std::string events(1, 0), trace(2, 1);
  for (char name = 0; name < 11; ++name) {
    events += {name, 0, name, 1, 0, 1, 0, 0, 0, 0, 0, 1, 3, 3, 9};
    trace +=
        {static_cast<char>(name % 8), static_cast<char>(name % 4), 0, 0, name, 0, 5, 0, 1, 3, 5, 0};
  }
  return {events, trace};
}

void run(std::string_view input) {
  const tests::Scratch scratch;
  Choices choose(input);
  (choose.below(2) == 0 ? import_events : import_trace)(choose, scratch.path());
  check_exports(scratch.path());
}

}  // namespace stepring::fuzz
