#include "spans/folder.h"

#include <fcntl.h>

#include <set>

#include "spans/summary.h"
#include "spans/timeline.h"

namespace stepring::spans {
namespace {

constexpr int64_t kSearchNs = 2 * kSecond;  // the next segment cannot be begun meanwhile
constexpr size_t kMostSteps = 256;

// Calls `visit` with each chunk of events in a segment, until it returns false.
template <typename Visit>
void for_each_chunk(const std::string& stream_path, uint64_t number, Visit&& visit) {
  journal::Segment segment(File::open(journal::segment_path(stream_path, number), O_RDONLY));
  while (const auto chunk = segment.next()) {
    if (chunk->type != journal::ChunkType::kEvents) continue;
    journal::ChunkDecoder decoder(chunk->payload);
    if (decoder.ok() && !visit(decoder)) return;
  }
}

// How far earlier attempts may have got, since the time spent redoing that is told by a step that
// may be folded away. It is the last step that their rank 0 began, or the one before.
std::vector<int64_t> steps_done_before(const std::string& run_path, const std::string& own) {
  const int64_t deadline = monotonic_ns() + kSearchNs;
  std::set<int64_t> steps;
  for (const std::string& stream : journal::list_streams(run_path)) {
    if (monotonic_ns() > deadline || steps.size() >= kMostSteps) break;
    const std::string path = journal::stream_path(run_path, stream);
    const std::vector<uint64_t> numbers = journal::list_segments(path);
    if (stream == own || numbers.empty()) continue;
    bool leads = false;
    for_each_chunk(path, numbers.back(), [&](const journal::ChunkDecoder& decoder) {
      leads = decoder.state().rank == 0 && (decoder.state().flags & kChild) == 0;
      return false;
    });
    std::array<int64_t, 2> last{kNoStep, kNoStep};
    for (size_t i = numbers.size() - std::min<size_t>(numbers.size(), 2);
         leads && i < numbers.size(); ++i) {
      Names names;
      for_each_chunk(path, numbers[i], [&](journal::ChunkDecoder& decoder) {
        decoder.decode(names, [&](const Event& event) {
          if (event.name == name::kBatch && event.kind == Kind::kStart && event.step > last[1]) {
            last = {last[1], event.step};
          }
        });
        return true;
      });
    }
    steps.insert(last.begin(), last.end());
  }
  steps.erase(kNoStep);
  return {steps.begin(), steps.end()};
}

template <typename Reader>
std::string state_after(Reader& reader, uint64_t segment) {
  reader.read_through(segment);
  Archive archive;
  reader.transfer(archive);
  return archive.bytes();
}

void fold(const std::string& run_path, const std::string& stream, uint64_t last_segment) {
  const std::string path = journal::stream_path(run_path, stream);
  Summary summary(run_path, stream);
  Timeline timeline(run_path, stream, INT64_MAX, kNoStep);
  std::optional<Totals> totals = read_totals(path);
  if (totals) {
    load_state(totals->summary, summary);
    load_state(totals->timeline, timeline);
  } else {
    summary.read_through(journal::list_segments(path).at(0));
    totals.emplace().extent = {.first = summary.pass().reader().cursor(),
                               .from_ns = summary.last_ns(),
                               .from_step = summary.latest_step()};
    if (summary.pass().reader().state().rank == 0) {
      timeline.watch_for(steps_done_before(run_path, stream));
    }
  }
  totals->summary = state_after(summary, last_segment);
  totals->timeline = state_after(timeline, last_segment);
  totals->extent.end = summary.pass().reader().cursor();
  totals->extent.until_ns = summary.last_ns();
  totals->extent.until_step = summary.latest_step();
  write_totals(path, *totals);
}

}  // namespace

journal::Writer::BeforeTrim folder(std::string run_path, std::string stream) {
  return [run_path = std::move(run_path), stream = std::move(stream)](uint64_t last_segment) {
    fold(run_path, stream, last_segment);
  };
}

}  // namespace stepring::spans
