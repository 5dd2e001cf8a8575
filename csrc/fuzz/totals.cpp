// The input stands in for a part of a golden run's totals, under sound checksums. Its first byte
// says which. A reader must then take the totals whole, or count them as unreadable.
#include <fcntl.h>

#include <fstream>

#include "fuzz/target.h"
#include "spans/summary.h"
#include "spans/timeline.h"
#include "spans/totals_v1.h"
#include "tests/support/scratch.h"

namespace stepring::fuzz {
namespace {

enum Part : char { kWhole, kSummary, kTimeline, kVersion1, kParts };

const std::string kStream(20, '0');

std::string golden_run(const std::string& name) { return STEPRING_GOLDEN "/" + name + "/run"; }

std::string golden_payload(const std::string& name) {
  const std::string path = journal::totals_path(journal::stream_path(golden_run(name), kStream));
  journal::Segment segment(File::open(path, O_RDONLY));
  return std::string(segment.next()->payload);
}

spans::Totals golden_totals() {
  return spans::read_totals(journal::stream_path(golden_run("v2-folded"), kStream)).value();
}

std::string payload_with(Part part, std::string_view bytes) {
  if (part == kWhole) return std::string(bytes);
  if (part == kVersion1) return spans::upgrade_totals(bytes).value_or("");
  static const spans::Totals sound = golden_totals();
  spans::Totals totals = sound;
  (part == kSummary ? totals.summary : totals.timeline) = bytes;
  Archive archive;
  totals.transfer(archive);
  return archive.bytes();
}

struct CopiedRun : tests::Scratch {
  CopiedRun() {
    std::filesystem::copy(golden_run("v2-folded"), path(),
                          std::filesystem::copy_options::recursive);
  }
};

}  // namespace

std::vector<std::string> seeds() {
  const spans::Totals totals = golden_totals();
  return {char{kWhole} + golden_payload("v2-folded"), char{kSummary} + totals.summary,
          char{kTimeline} + totals.timeline, char{kVersion1} + golden_payload("v1-folded")};
}

void run(std::string_view input) {
  if (input.empty()) return;
  static const CopiedRun copy;
  const std::string stream_path = journal::stream_path(copy.path(), kStream);
  const auto part = static_cast<Part>(static_cast<uint8_t>(input[0]) % kParts);
  std::ofstream(journal::totals_path(stream_path), std::ios::binary)
      << journal::frame_chunk(journal::ChunkType::kTotals, payload_with(part, input.substr(1)));

  const bool sound = spans::read_totals(stream_path).has_value();
  spans::Summary summary(copy.path(), kStream);
  summary.update();
  REQUIRE(sound || (summary.skipped_bytes() > 0 && !summary.folded()));
  for (const spans::NameTotals& each : summary.totals()) {
    if (each.ok.count() > 0) REQUIRE(each.ok.quantile(0.5) <= each.ok.quantile(0.99));
  }
  const int64_t middle = summary.first_ns().value_or(0) / 2 + summary.last_ns() / 2;
  for (const int64_t until_ns : {middle, INT64_MAX}) {
    spans::Timeline(copy.path(), kStream, until_ns, 25).update(UINT64_MAX);
  }
}

}  // namespace stepring::fuzz
