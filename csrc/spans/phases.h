// The phases into which a step's time is divided. They are the columns of the table of steps.
#pragma once

#include <string>
#include <vector>

#include "base/event.h"

namespace stepring::spans {

// In the order in which they come. A step runs from the end of one batch to the end of the next.
enum Phase : uint8_t {
  kBetween,
  kInCheckpoint,
  kInValidation,
  kInData,
  kAfterData,
  kInBatch,
  kInForward,
  kAfterForward,
  kInBackward,
  kAfterBackward,
  kInOptimizer,
  kAfterOptimizer,
  kFirstOwnPhase,  // the program's own spans
  kPhaseLimit = 20,
};

// One for all the ranks of an attempt, so that a name has the same column in each.
class Phases {
 public:
  struct Column {
    std::string name;
    Phase after;      // the standard phase in which it was first seen
    bool collective;  // by its name, ranks wait for each other in it
  };

  Phases() {
    for (const char* name : {"BETWEEN", "CHECKPOINT", "VALIDATION", "DATA", "BETWEEN", "BATCH",
                             "FORWARD", "BATCH", "BACKWARD", "BATCH", "OPTIMIZER", "BATCH"}) {
      columns_.push_back({name, static_cast<Phase>(columns_.size()), false});
    }
  }

  const std::vector<Column>& columns() const { return columns_; }

  // The phase of a span of the program's own that begins in `outer`, which is a standard one.
  // Only a collective splits FORWARD, BACKWARD or OPTIMIZER.
  Phase of(std::string_view name, Phase outer) {
    const bool collective = is_collective(name);
    if (!collective && (outer == kInForward || outer == kInBackward || outer == kInOptimizer)) {
      return outer;
    }
    size_t index = kFirstOwnPhase;
    while (index < columns_.size() && columns_[index].name != name) ++index;
    if (index == kPhaseLimit) return outer;
    if (index == columns_.size()) columns_.push_back({std::string(name), outer, collective});
    return static_cast<Phase>(index);
  }

 private:
  static bool is_collective(std::string_view name) {
    std::string text(name);
    for (char& each : text) each = each >= 'A' && each <= 'Z' ? static_cast<char>(each | 32) : each;
    const auto has = [&](const char* part) { return text.find(part) != text.npos; };
    return has("reduce") || has("barrier") || has("nccl") || text == "comm" || text == "sync";
  }

  std::vector<Column> columns_;
};

}  // namespace stepring::spans
