// Reads and writes <stream>/totals, which journal/totals_format.h specifies.
#pragma once

#include "base/archive.h"
#include "base/event.h"
#include "journal/totals_format.h"

namespace stepring::spans {

// The events that are known only by their totals. Those of the first segment stay.
struct Extent {
  uint64_t first = 0;  // their numbers
  uint64_t end = 0;
  int64_t from_ns = 0;
  int64_t until_ns = 0;
  int64_t from_step = kNoStep;
  int64_t until_step = kNoStep;

  void transfer(Archive& archive) {
    using enum journal::field::Extent;
    archive(kFirst, first, kEnd, end, kFromNs, from_ns, kUntilNs, until_ns);
    archive(kFromStep, from_step, kUntilStep, until_step);
  }
};

struct Totals {
  Extent extent;
  std::string summary;  // the states of a Summary and a Timeline that have read that far
  std::string timeline;

  void transfer(Archive& archive) {
    using enum journal::field::Totals;
    archive(kExtent, extent, kSummary, summary, kTimeline, timeline);
  }
};

// Nothing if there are none, or if any part of them is unsound: `unreadable_bytes` is then set to
// their size. Throws as journal::Reader does.
std::optional<Totals> read_totals(const std::string& stream_path,
                                  uint64_t* unreadable_bytes = nullptr);
void write_totals(const std::string& stream_path, Totals& totals);

// Gives `reader` a stored state. False if that is unsound, which none from read_totals() is.
template <typename Reader>
bool load_state(std::string_view state_untrusted, Reader&& reader) {
  Archive archive(state_untrusted);
  reader.transfer(archive);
  return archive.ok();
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
