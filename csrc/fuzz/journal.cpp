// Fuzzes all that reads a journal. The input is pieces, each a Piece and its bytes, with
// kSeparator between them. Most get right checksums, which no fuzzer would find by itself.
#include <fstream>

#include "fuzz/target.h"
#include "lines/feed.h"
#include "otlp/feed.h"
#include "spans/summary.h"
#include "tests/support/scratch.h"

namespace stepring::fuzz {
namespace {

enum Piece : uint8_t {
  kRaw,
  kAbout,
  kEvents,
  kRepeated,  // a count, a gap, then an Events payload without `first`, which is filled in
  kSegment,   // how many segment numbers to leave out
  kFollow,    // the readers catch up here, as they do with a growing stream
  kPieceCount,
};

constexpr std::string_view kSeparator = "\xf8\xf9";
constexpr size_t kMaxPieces = 24;
constexpr size_t kMaxRepeatedBytes = 48 << 10;
const std::string kStream = "a1";

// Whether `bytes` is protobuf fields, with messages inside as far down as the items.
bool well_framed(std::string_view bytes, int depth, uint64_t& items) {
  ByteReader in(bytes);
  while (!in.done()) {
    const uint64_t tag = in.varint();
    if (tag % 8 == 0) {
      in.varint();
    } else if (tag % 8 == 1 || tag % 8 == 5) {
      in.bytes(tag % 8 == 1 ? 8 : 4);
    } else if (tag % 8 == 2) {
      const std::string_view inner = in.sized();
      items += depth == 2 && tag / 8 == 2;
      const bool leads_to_items = depth == 0 || (depth < 3 && tag / 8 == 2);
      if (leads_to_items && !well_framed(inner, depth + 1, items)) return false;
    } else {
      return false;
    }
  }
  return in.ok();
}

struct Export {
  Export(const std::string& run_path, otlp::Signal signal, uint64_t from)
      : feed(run_path, kStream, signal, from), cursor(from) {}

  void follow() {
    while (const auto request = feed.next()) {
      uint64_t found = 0;
      REQUIRE(request->bytes.size() <= otlp::Feed::kMaxRequestBytes);
      REQUIRE(well_framed(request->bytes, 0, found) && found == request->items);
      REQUIRE(request->cursor >= cursor);
      cursor = request->cursor;
      items += found;
      if (!first) first = {cursor, items};
    }
  }

  otlp::Feed feed;
  uint64_t cursor;
  uint64_t items = 0;
  std::optional<std::pair<uint64_t, uint64_t>> first;  // those two after the first request
};

// Counts spans as they are, and as a summary does.
struct SpanCounts {
  explicit SpanCounts(const std::string& run_path) : pass(run_path, kStream, *this) {}

  void on_chunk() {}
  void on_event(const Event&, const spans::Span*) {}
  void on_span(const spans::Span& span, const spans::Ending& ending) {
    const bool ok = ending.status == Status::kOk;
    ++all;
    shares += ok && span.name == name::kBatch ? static_cast<uint64_t>(spans::batches_in(span)) : 1;
    may_join += ok && span.name == name::kCheckpoint &&
                find_attribute(span.attributes, name::kContinues).has_value();
  }

  spans::Pass<SpanCounts> pass;
  uint64_t all = 0;
  uint64_t shares = 0;    // one BATCH can stand for several
  uint64_t may_join = 0;  // saves that continue the one before
};

class Readers {
 public:
  explicit Readers(const std::string& run_path)
      : run_path_(run_path),
        summary_(run_path, kStream),
        counts_(run_path),
        lines_(run_path, kStream),
        logs_(run_path, otlp::Signal::kLogs, 0),
        traces_(run_path, otlp::Signal::kTraces, 0) {}

  void follow() {
    summary_.update();
    while (counts_.pass.advance()) {
    }
    logs_.follow();
    traces_.follow();
    for (std::string_view text; !(text = lines_.next()).empty();) count_lines(text);
  }

  void finish() {
    follow();
    const journal::Reader& reader = summary_.pass().reader();
    REQUIRE(reader.events() + reader.trimmed_events() <= reader.cursor());
    REQUIRE(line_count_ == logs_.items && line_count_ <= reader.events());
    REQUIRE(logs_.feed.take_skipped() == reader.cursor() - reader.events());
    for (const NameId open : summary_.last().open_spans) REQUIRE(reader.names().knows(open));
    uint64_t spans = 0;
    for (const spans::NameTotals& totals : summary_.totals()) {
      for (const uint64_t count : totals.by_status) spans += count;
      if (totals.ok.count() > 0) REQUIRE(totals.ok.quantile(0.5) <= totals.ok.quantile(0.99));
    }
    REQUIRE(counts_.all == traces_.items);
    REQUIRE(spans <= counts_.shares && spans + counts_.may_join >= counts_.shares);

    if (!traces_.first) return;
    const auto [cursor, sent] = *traces_.first;
    Export resumed(run_path_, otlp::Signal::kTraces, cursor);
    resumed.follow();
    REQUIRE(sent + resumed.items >= counts_.all);
  }

 private:
  // Tracing the comparisons of every byte would take most of the fuzzer's time.
#ifdef __clang__
  [[clang::no_sanitize("coverage")]]
#endif
  void count_lines(std::string_view text) {
    for (const char c : text) {
      REQUIRE(c == '\n' || (c >= ' ' && c <= '~'));
      line_count_ += c == '\n';
    }
  }

  std::string run_path_;
  spans::Summary summary_;
  SpanCounts counts_;
  lines::Feed lines_;
  Export logs_;
  Export traces_;
  uint64_t line_count_ = 0;
};

// Begins a stream anew, and adds to it.
class Stream {
 public:
  explicit Stream(const std::string& run_path) : path_(journal::stream_path(run_path, kStream)) {
    std::filesystem::create_directories(path_);
    for (const auto& entry : std::filesystem::directory_iterator(path_)) {
      std::filesystem::remove(entry);
    }
  }

  void add(int piece, std::string_view bytes) {
    ByteReader in(bytes);
    if (piece == kRaw) {
      pending_ += bytes;
    } else if (piece == kAbout) {
      pending_ += journal::frame_chunk(journal::ChunkType::kAbout, bytes);
    } else if (piece == kEvents) {
      add_events(bytes);
    } else if (piece == kRepeated) {
      const auto times = in.fixed<uint8_t>();
      const auto gap = in.fixed<uint8_t>();
      for (int i = 0; i < times && total_ < kMaxRepeatedBytes; ++i) {
        std::string payload;
        append_varint(payload, next_ + gap);
        add_events(payload.append(in.rest()));
      }
    } else {
      flush();
      segment_ += 1 + in.fixed<uint8_t>();
    }
  }

  void flush() {
    std::ofstream file(journal::segment_path(path_, segment_), std::ios::binary | std::ios::app);
    REQUIRE((file << std::exchange(pending_, {})).flush().good());
  }

 private:
  void add_events(std::string_view payload) {
    const journal::ChunkDecoder decoder(payload);
    if (decoder.ok()) next_ = decoder.first() + decoder.count();
    pending_ += journal::frame_chunk(journal::ChunkType::kEvents, payload);
    total_ += sizeof(journal::ChunkHeader) + payload.size();
  }

  std::string path_;
  std::string pending_;
  uint64_t segment_ = 0;
  uint64_t next_ = 0;
  size_t total_ = 0;
};

std::string piece(Piece kind, std::string_view bytes = {}) {
  return std::string(1, static_cast<char>(kind)).append(bytes).append(kSeparator);
}

// The payload of a chunk with an event for each of `steps`.
std::string payload(uint64_t first, std::initializer_list<std::pair<Kind, NameId>> steps) {
  Names names;
  names.define(name::kFirstUser, "caf\xc3\xa9 \"\xf0\x9f\x94\xa5\"\n");
  AttributeBuilder attributes;
  attributes.add_integer(name::kGlobalStep, 3);
  attributes.add_text(name::kExceptionMessage, names[name::kFirstUser]);
  attributes.add_float(name::kFirstUser, 0.5);
  attributes.add_bool(name::kBackground, true);
  journal::ChunkEncoder encoder;
  Event event;
  for (const auto& [kind, id] : steps) {
    event.kind = kind;
    event.name = id;
    event.time_ns += 1000;
    event.step = id == name::kBatch ? 4 : kNoStep;
    event.track = id == name::kCheckpointAsync ? Track{2} << 32 | 8 : 7;
    event.span_id = id == name::kData ? 99 : 0;
    event.attributes = encoder.count() % 4 == 1 ? attributes.bytes() : std::string_view();
    encoder.add(event, names);
  }
  journal::State state;
  state.rank = static_cast<uint32_t>(first / 10);
  state.losses[kDropped] = 1;
  return std::string(encoder.finish(first, state).substr(sizeof(journal::ChunkHeader)));
}

}  // namespace

std::vector<std::string> seeds() {
  using namespace name;
  constexpr Kind kOne = Kind::kInstant, kStart = Kind::kStart, kEnd = Kind::kEnd;
  const std::string about =
      '\0' + encode_about({{"host.name", "h"}, {"process.pid", "7"}, {"stepring.run", "r"}});
  const std::string opening = payload(0, {{kOne, kProcessStart},
                                          {kStart, kBatch},
                                          {kStart, kData},
                                          {kEnd, kData},
                                          {kStart, kFirstUser},
                                          {kOne, kExceptionDetected},
                                          {Kind::kSample, kFirstUser}});
  const std::string middle = payload(7, {{kEnd, kBatch},
                                         {kStart, kValidation},
                                         {kStart, kCheckpoint},
                                         {kEnd, kCheckpointSync},
                                         {kEnd, kCheckpointAsync},
                                         {kEnd, kFirstUser}});
  const std::string closing = payload(13, {{kStart, kCheckpointAsync}, {kOne, kProcessLost}});
  const std::string begun = piece(kAbout, about) + piece(kEvents, opening);
  const std::string raw = journal::frame_chunk(journal::ChunkType::kEvents, middle);
  const auto repeated = [](char times, const std::string& events) {
    return piece(kRepeated, std::string{times, 0} + events.substr(1));
  };
  return {
      begun + piece(kFollow) + piece(kEvents, middle) + piece(kEvents, closing),
      begun + piece(kFollow) + piece(kSegment, "\1") + piece(kAbout, '\15' + about.substr(1)) +
          piece(kEvents, closing),
      begun + piece(kRaw, raw.substr(0, 20)) + piece(kFollow) + piece(kRaw, raw.substr(20)),
      piece(kRaw, journal::frame_chunk(journal::ChunkType::kAbout, about) + "damage" + raw),
      begun + repeated(3, opening) + repeated(3, middle) + repeated(1, closing),
  };
}

void run(std::string_view input) {
  static const tests::Scratch scratch;
  Stream stream(scratch.path());
  Readers readers(scratch.path());
  try {
    for (size_t i = 0; i < kMaxPieces && !input.empty(); ++i) {
      const size_t end = std::min(input.find(kSeparator, 1), input.size());
      const int kind = static_cast<uint8_t>(input[0]) % kPieceCount;
      if (kind == kFollow) {
        stream.flush();
        readers.follow();
      } else {
        stream.add(kind, input.substr(1, end - 1));
      }
      input.remove_prefix(std::min(end + kSeparator.size(), input.size()));
    }
    stream.flush();
    readers.finish();
  } catch (const journal::NewerFormat&) {
    // The one refusal that a readable file may meet.
  }
}

}  // namespace stepring::fuzz
