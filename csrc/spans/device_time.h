// The DEVICE_TIME event: how long the device spent in each phase of an earlier step.
#pragma once

#include "base/attributes.h"
#include "spans/phases.h"

namespace stepring::spans {

struct DevicePhase {
  std::string_view key;
  Phase phase;
};

inline constexpr std::array<DevicePhase, 8> kDevicePhases{{
    {"between_ns", kBetween},
    {"checkpoint_ns", kInCheckpoint},
    {"validation_ns", kInValidation},
    {"data_ns", kInData},
    {"forward_ns", kInForward},
    {"batch_ns", kAfterForward},  // the rest of the batch
    {"backward_ns", kInBackward},
    {"optimizer_ns", kInOptimizer},
}};

using DeviceTime = std::array<int64_t, kDevicePhases.size()>;

// `event` is a single one.
inline std::optional<DeviceTime> device_time_of(const Event& event, const Names& names) {
  if (event.attributes.empty() || event.step == kNoStep || names[event.name] != "DEVICE_TIME") {
    return std::nullopt;
  }
  DeviceTime time{};
  for_each_attribute(event.attributes, [&](const Attribute& each) {
    for (size_t i = 0; i < time.size(); ++i) {
      if (names[each.key] == kDevicePhases[i].key) time[i] = std::max<int64_t>(each.integer, 0);
    }
  });
  return time;
}

}  // namespace stepring::spans
