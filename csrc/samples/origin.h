// How a stream of samples describes itself in event lines and OTLP, which have no folder to say it.
#pragma once

#include "samples/walk.h"

namespace stepring::samples {

// In an exported description, it marks samples. The stored key has a dot in the prefix's place.
inline constexpr char kExportedGap[] = "stepring.samples.longest_gap_ns";
inline constexpr std::string_view kDefinition = "METRIC";

struct Origin {
  About about;
  uint32_t rank = 0;  // one that their flusher served
};

// Nothing if `reader`, which has read a chunk, is of a process.
inline std::optional<Origin> origin_of(const journal::Reader& reader) {
  if (!reader.about().contains(".longest_gap_ns")) return std::nullopt;
  Origin origin{reader.about()};
  origin.about[kExportedGap] = lookup(reader.about(), ".longest_gap_ns");
  origin.about["stepring.samples.interval_ns"] = lookup(reader.about(), ".interval_ns");
  origin.about.emplace("service.name", "stepring");
  origin.about.emplace("service.instance.id", reader.process());

  // The run's name is stored only by its processes. A flusher's streams begin with 8 digits alike.
  const std::string& path = reader.path();
  const std::string run_path = path.substr(0, path.rfind("/samples/journal/"));
  const std::string prefix = path.substr(path.rfind('/') + 1, 8);
  std::vector<std::string> streams = journal::list_streams(run_path);
  std::stable_partition(streams.begin(), streams.end(),
                        [&](auto& name) { return name.starts_with(prefix); });
  for (const std::string& stream : streams) {
    Walk process(run_path, stream);
    process.update([](auto&&...) {});
    if (!process.state()) continue;
    origin.rank = process.state()->rank;
    const auto run = process.about().find("stepring.run");
    if (run != process.about().end()) origin.about.insert(*run);
    break;
  }
  return origin;
}

}  // namespace stepring::samples
