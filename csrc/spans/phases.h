// The phases into which a step's time is divided. They are the columns of the table of steps.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <string>

#include "base/event.h"
#include "base/turns.h"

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

  explicit Phases(Turns& turns) : turns_(turns) {
    for (const char* name : {"BETWEEN", "CHECKPOINT", "VALIDATION", "DATA", "BETWEEN", "BATCH",
                             "FORWARD", "BATCH", "BACKWARD", "BATCH", "OPTIMIZER", "BATCH"}) {
      add({name, static_cast<Phase>(count_.load()), false});
    }
  }

  std::span<const Column> columns() const { return {columns_.data(), count_}; }

  // The phase of a span of the program's own that begins in `outer`, which is a standard one.
  // Only a collective splits FORWARD, BACKWARD or OPTIMIZER.
  Phase of(std::string_view name, Phase outer) {
    const bool collective = is_collective(name);
    if (!collective && (outer == kInForward || outer == kInBackward || outer == kInOptimizer)) {
      return outer;
    }
    for (size_t index = kFirstOwnPhase; index < kPhaseLimit; ++index) {
      if (index == count_) turns_.await();
      if (index == count_) add({std::string(name), outer, collective});
      if (columns_[index].name == name) return static_cast<Phase>(index);
    }
    return outer;
  }

 private:
  void add(Column column) {
    columns_[count_] = std::move(column);
    ++count_;
  }

  static bool is_collective(std::string_view name) {
    std::string text(name);
    for (char& each : text) each = each >= 'A' && each <= 'Z' ? static_cast<char>(each | 32) : each;
    const auto has = [&](const char* part) { return text.find(part) != text.npos; };
    return has("reduce") || has("barrier") || has("nccl") || text == "comm" || text == "sync";
  }

  Turns& turns_;
  std::array<Column, kPhaseLimit> columns_;
  std::atomic<size_t> count_ = 0;
};

}  // namespace stepring::spans
