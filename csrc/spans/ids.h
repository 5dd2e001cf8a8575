// Trace and span ids. They follow from what is in the journal, so a resend repeats them, and so
// does every later release.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/event.h"

namespace stepring::spans {

// The finaliser of SplitMix64: a bijection in which every bit affects every other.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0x9e3779b97f4a7c15;
  for (const char c : text) hash = mix(hash + static_cast<uint8_t>(c) + 1);
  return hash;
}

// Never 0, which OTLP reads as no id.
[[gnu::always_inline]] constexpr uint64_t span_id(uint64_t process_hash, uint64_t sequence) {
  const uint64_t id = mix(process_hash + sequence);
  return id + (id == 0);
}

struct TraceId {
  uint64_t high;
  uint64_t low;
};

// One for each step of a run; a span with no step has its own.
constexpr TraceId trace_id(uint64_t run_hash, int64_t step, uint64_t span) {
  const uint64_t high =
      mix(step == kNoStep ? ~run_hash ^ span : run_hash + static_cast<uint64_t>(step));
  return {high, mix(high ^ run_hash) | 1};
}

}  // namespace stepring::spans
