// <stream>/totals: what a stream added up to where its segments were last removed.
//
// It is Totals chunks whose payloads, joined, are one Totals in the form of base/archive.h. The two
// states in it are those of a Summary and a Timeline that have read up to that place, so their
// transfer() functions are part of the journal's format. The file is only ever replaced whole.
#pragma once

#include "base/archive.h"
#include "base/event.h"

namespace stepring::spans {

// The events that are known only by their totals. Those of the first segment stay.
struct Extent {
  uint64_t first = 0;  // their numbers
  uint64_t end = 0;
  int64_t from_ns = 0;
  int64_t until_ns = 0;
  int64_t from_step = kNoStep;
  int64_t until_step = kNoStep;

  void transfer(Archive& archive) { archive(first, end, from_ns, until_ns, from_step, until_step); }
};

struct Totals {
  Extent extent;
  std::string summary;
  std::string timeline;

  void transfer(Archive& archive) { archive(extent, summary, timeline); }
};

// Nothing if there are none, or they are damaged. Throws as journal::Reader does.
std::optional<Totals> read_totals(const std::string& stream_path);
void write_totals(const std::string& stream_path, Totals& totals);

// Gives `reader` a stored state. False, and no change, if that is not one; `probe` is spoilt.
template <typename Reader>
bool load_state(std::string_view state_untrusted, Reader& reader, Reader&& probe) {
  Archive trial(state_untrusted);
  probe.transfer(trial);
  if (!trial.done()) return false;
  Archive archive(state_untrusted);
  reader.transfer(archive);
  return true;
}

// Reads one more chunk or, where segments are gone, has `take_up` load the totals in their place.
template <typename Pass, typename TakeUp>
bool advance_over_folds(Pass& pass, TakeUp&& take_up) {
  const uint64_t cursor = pass.reader().cursor();
  if (pass.removal_is_next()) {
    const std::optional<Totals> totals = read_totals(pass.reader().path());
    if (totals && totals->extent.end > cursor) take_up(*totals);
    if (pass.reader().cursor() > cursor) return true;
  }
  return pass.advance_if_ready();
}

}  // namespace stepring::spans
