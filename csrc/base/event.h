// What an event is. The numbers on this page are stored in rings and journals: add, never change.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace stepring {

enum class Kind : uint8_t {
  kInstant,
  kStart,
  kEnd,
  kSample,  // a reading of a device or host: text attributes are labels, the others values
};

enum class Status : uint8_t { kOk, kFailed, kSkipped, kAborted };
inline constexpr std::array<std::string_view, 4> kStatusNames{"ok", "failed", "skipped", "aborted"};

// An event's name is its base name plus the suffix of its kind.
inline constexpr std::array<std::string_view, 4> kKindSuffixes{"", "_START", "_END", ""};

inline constexpr int64_t kNoStep = -1;
inline constexpr int64_t kMaxStep = (int64_t{1} << 40) - 2;

// Base names and attribute keys share one numbering within a process.
using NameId = uint32_t;

namespace name {
enum : NameId {
  kOverflow,  // stands in for names past the limit; the true one is the attribute kTrueName
  kTraining,
  kEpoch,
  kBatch,
  kData,
  kForward,
  kBackward,
  kOptimizer,
  kValidation,
  kCheckpoint,
  kCheckpointSync,
  kCheckpointAsync,
  kCheckpointSaved,
  kExceptionDetected,
  kProcessStart,  // the three kProcess names are single events, whatever their suffix
  kProcessEnd,
  kProcessLost,
  kExceptionType,
  kExceptionMessage,
  kExceptionStacktrace,
  kExceptionNumber,  // ties a PROCESS_END to the EXCEPTION_DETECTED that caused it
  kOutcome,          // on PROCESS_END: finished, stopped or failed. On PROCESS_LOST: aborted
  kTrueName,
  kBackground,  // on CHECKPOINT_SYNC_END: a CHECKPOINT_ASYNC_END is certain to follow
  kSeen,        // on PROCESS_LOST: false if the time is only the last sign of life
  kGlobalStep,
  kPythonStack,  // and its attributes: see ring/stack_watch.h
  kStack,
  kWorkerStacks,
  kStillNs,
  kBatches,       // on BATCH_START: how many batches this one call runs
  kContinues,     // on CHECKPOINT_START and CHECKPOINT_SAVED: another file of the latest checkpoint
  kMinor,         // on CHECKPOINT_START: other ranks write nearly all of it
  kStepInferred,  // its step is that of the next batch, by a checkpoint that was loaded
  kBuiltInCount,
  kFirstUser = 48,
};
}  // namespace name

inline constexpr std::array<std::string_view, name::kBuiltInCount> kBuiltInNames{
    "TOO_MANY_NAMES",
    "TRAINING",
    "EPOCH",
    "BATCH",
    "DATA",
    "FORWARD",
    "BACKWARD",
    "OPTIMIZER",
    "VALIDATION",
    "CHECKPOINT",
    "CHECKPOINT_SYNC",
    "CHECKPOINT_ASYNC",
    "CHECKPOINT_SAVED",
    "EXCEPTION_DETECTED",
    "PROCESS_START",
    "PROCESS_END",
    "PROCESS_LOST",
    "exception.type",
    "exception.message",
    "exception.stacktrace",
    "stepring.exception",
    "stepring.outcome",
    "stepring.name",
    "stepring.background",
    "stepring.seen",
    "global_step",
    "PYTHON_STACK",
    "stepring.stack",
    "stepring.workers",
    "stepring.still_ns",
    "stepring.batches",
    "stepring.continues",
    "stepring.minor",
    "STEP_INFERRED",
};

inline constexpr size_t kMaxNameBytes = 200;
inline constexpr NameId kNameIdLimit = 8192;

// Ways in which what a program asked to record differs from what was kept. Each is a count.
enum Loss : uint32_t {
  kDropped,        // events that met a full ring
  kDamaged,        // stretches of a ring that failed validation
  kBadNames,       // names that were cut, or whose event was left out
  kBadSteps,       // steps that were left out
  kBadAttributes,  // attributes that were cut or left out
  kExcessNames,    // events and spans recorded under name::kOverflow
  kLossCount,
};
inline constexpr std::array<std::string_view, kLossCount> kLossNames{
    "dropped", "damaged", "bad_names", "bad_steps", "bad_attributes", "excess_names"};
using Losses = std::array<uint64_t, kLossCount>;

enum ProcessFlag : uint32_t {
  kChild = 1,       // a loader worker or the like: never a rank, an attempt or a fault
  kStepsGiven = 2,  // the program supplied step numbers, so they hold across restarts
};

// Spans nest within a track: a thread (low half) and, if not 0, one of its tasks (high half).
using Track = uint64_t;

struct Event {
  int64_t time_ns = 0;
  int64_t step = kNoStep;
  Track track = 0;
  uint64_t sequence = 0;  // its number within the process; set by the journal's reader
  uint64_t span_id = 0;   // only where the event came from elsewhere with an id of its own
  NameId name = 0;
  Kind kind = Kind::kInstant;
  Status status = Status::kOk;
  std::string_view attributes;  // see attributes.h
};

// For a call that is seldom made. Field by field, so that the original can stay in registers.
[[gnu::always_inline]] inline Event copy_of(const Event& e) {
  const std::string_view attributes(e.attributes.data(), e.attributes.size());
  return {e.time_ns, e.step, e.track, e.sequence, e.span_id, e.name, e.kind, e.status, attributes};
}

inline bool ends_process(NameId id) { return id == name::kProcessEnd || id == name::kProcessLost; }
inline bool ends_process(const Event& event) { return ends_process(event.name); }

// It is recorded about a thread, and not by it, so it shows no progress and takes no time.
inline bool is_stack(const Event& event) {
  // The hint keeps GCC from loading both at once, which stalls on the stores that just wrote them.
  return __builtin_expect(event.name == name::kPythonStack, 0) && event.kind == Kind::kInstant;
}

// The exporters add attributes with such keys, and no key may come twice.
inline bool is_reserved_key(std::string_view key) {
  return key.starts_with("stepring.") || key == "thread.id";
}

struct SplitName {
  std::string_view base;
  Kind kind;
};

inline SplitName split_event_name(std::string_view text) {
  for (const Kind kind : {Kind::kStart, Kind::kEnd}) {
    const std::string_view suffix = kKindSuffixes[static_cast<size_t>(kind)];
    if (text.size() <= suffix.size() || !text.ends_with(suffix)) continue;
    const std::string_view base = text.substr(0, text.size() - suffix.size());
    if (base != "PROCESS") return {base, kind};
  }
  return {text, Kind::kInstant};
}

}  // namespace stepring
