// What DFTracer and DLIO call our spans, and the keys that our exports add.
#pragma once

#include "base/event.h"

namespace stepring::files::trace {

struct CurrentName {
  NameId ours;
  std::string_view category;
  std::string_view name;
};

inline constexpr CurrentName kCurrentNames[] = {
    {name::kTraining, "pipeline", "train"},       {name::kEpoch, "pipeline", "epoch"},
    {name::kValidation, "pipeline", "evaluate"},  {name::kData, "dataloader", "fetch.iter"},
    {name::kBatch, "compute", "compute"},         {name::kForward, "compute", "forward"},
    {name::kBackward, "compute", "backward"},     {name::kOptimizer, "compute", "step"},
    {name::kCheckpoint, "checkpoint", "capture"},
};

struct OlderName {
  NameId ours;
  std::string_view name;
};

// A trace can have these beside the current names, for the same stretch of time.
inline constexpr OlderName kOlderNames[] = {
    {name::kTraining, "DLIOBenchmark.run"},
    {name::kEpoch, "DLIOBenchmark._train"},
    {name::kEpoch, "epoch.block"},
    {name::kValidation, "DLIOBenchmark._eval"},
    {name::kData, "loop.iter"},
    {name::kData, "<module>.iter"},
    {name::kData, "fetch-data.iter"},
    {name::kBatch, "TorchFramework.compute"},
    {name::kBatch, "TFFramework.compute"},
    {name::kCheckpoint, "PyTorchCheckpointing.save_checkpoint"},
};

// The attribute that keeps a span's `cat`.
inline constexpr std::string_view kCategory = "dftracer.cat";
// In the `args` of our own exports, what DFTracer has no place for.
inline constexpr std::string_view kStep = "stepring.step";
inline constexpr std::string_view kStatus = "stepring.status";
inline constexpr std::string_view kTask = "stepring.task";
inline constexpr std::string_view kProcess = "stepring.about";

inline const CurrentName* current_name_of(std::string_view ours) {
  for (const CurrentName& each : kCurrentNames) {
    if (kBuiltInNames[each.ours] == ours) return &each;
  }
  return nullptr;
}

}  // namespace stepring::files::trace
