// Sums up samples by device, metric and stretch of time.
#pragma once

#include <limits>
#include <set>

#include "samples/stream.h"

namespace stepring::samples {

// One metric over one stretch. The time between two samples is shared out among the stretches that
// it overlaps, so the tallies of neighbours add up to that of the whole.
struct Tally {
  double count = 0;  // these three are of the samples that fall within it
  double sum = 0;
  double last = 0;
  double least = std::numeric_limits<double>::infinity();  // a counter's are of its rise a second
  double most = -std::numeric_limits<double>::infinity();
  double amount = 0;     // a counter's rise; a gauge's integral over seconds
  double covered_s = 0;  // the time that `amount` is of
};

struct Series {
  std::vector<Tally> tallies;
  int64_t counted_until_ns = INT64_MIN;
};

struct Device {
  std::string kind;
  About labels;
  std::set<std::string> hosts;  // whose flushers sampled it; an exporter has its own name for one
  std::map<std::string, Series> series;
};

struct Placed {
  Stream* stream;
  int64_t shift_ns;  // puts its times on the run's timeline
};

// Stretch i is from edges[i] up to edges[i + 1]. With `only`, other metrics are passed over. Where
// streams overlap, a series is taken from the one that began first, for as long as that has it.
std::vector<Device> fold(std::vector<Placed> streams, const std::vector<int64_t>& edges,
                         const std::set<std::string, std::less<>>& only = {});

}  // namespace stepring::samples
