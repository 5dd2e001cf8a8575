// Writes one process's events with the journal's own encoder, far faster than Python could.
#include <cstdio>

#include "journal/chunk.h"
#include "journal/writer.h"

using namespace stepring;

namespace {

constexpr size_t kWriteBytes = 1 << 20;
constexpr Track kThread = 12345;

struct Row {
  int64_t time_ns, step, name, kind;
};

void write_stream(const char* path, const About& about, uint32_t rank, const Row* rows,
                  size_t count, int64_t flush_ns) {
  const Names names;
  const journal::State state{.rank = rank, .flags = kStepsGiven};
  journal::Writer writer(path, about, uint64_t{1} << 40);
  journal::ChunkEncoder encoder;
  journal::Position end;
  std::string chunks;
  AttributeBuilder finished;
  finished.add_text(name::kOutcome, "finished");
  for (size_t at = 0; at < count;) {
    const size_t first = at;
    const int64_t due_ns = flush_ns > 0 ? (rows[at].time_ns / flush_ns + 1) * flush_ns : INT64_MAX;
    encoder.begin(flush_ns > 0 ? due_ns : rows[at].time_ns);
    for (; at < count && rows[at].time_ns < due_ns && !encoder.full(); ++at) {
      Event event;
      event.time_ns = rows[at].time_ns;
      event.step = rows[at].step;
      event.track = kThread;
      event.name = static_cast<NameId>(rows[at].name);
      event.kind = static_cast<Kind>(rows[at].kind);
      if (event.name == name::kProcessEnd) event.attributes = finished.bytes();
      encoder.add(event, names);
    }
    chunks += encoder.finish(first, state);
    if (chunks.size() < kWriteBytes && at < count) continue;
    end = writer.prepare(end, chunks.size());
    writer.append(chunks);
    chunks.clear();
  }
}

}  // namespace

// `about` is keys and values in turn, and then null. With `flush_ns` 0, chunks are full.
extern "C" bool encode(const char* path, const char** about, uint32_t rank, const Row* rows,
                       size_t count, int64_t flush_ns) try {
  About facts;
  for (; *about != nullptr; about += 2) facts.emplace(about[0], about[1]);
  write_stream(path, facts, rank, rows, count, flush_ns);
  return true;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return false;
}
