// The METRICS event: a batch's work, which adds up, and readings such as its loss.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "spans/pairer.h"

namespace stepring::spans {

inline bool is_work(std::string_view key) {
  return key == "samples" || key == "tokens" || key == "flops";
}

// `around` is the span that a single event is in.
inline bool is_in_validation(const Span* around) {
  return around != nullptr && (around->in_validation || around->name == name::kValidation);
}

// Calls visit(key, value, inferred) for each number of a single event, if it is METRICS. They are
// inferred if an adapter took them, and not the program.
template <typename Visit>
void for_each_metric(const Event& event, const Names& names, Visit&& visit) {
  if (event.attributes.empty() || names[event.name] != "METRICS") return;
  bool inferred = false;  // its attribute comes first, but a JSON tool may have sorted them
  const auto is_mark = [&](const Attribute& each) {
    return each.type == Type::kTrue && names[each.key] == "inferred";
  };
  for_each_attribute(event.attributes, [&](const Attribute& each) { inferred |= is_mark(each); });
  for_each_attribute(event.attributes, [&](const Attribute& each) {
    if (each.key < name::kFirstUser || is_mark(each)) return;
    if (each.type != Type::kText) {
      const auto whole = each.type == Type::kInteger ? each.integer : each.type == Type::kTrue;
      visit(each.key, each.type == Type::kFloat ? each.real : static_cast<double>(whole), inferred);
    } else if (each.text == "NaN" || each.text == "Infinity" || each.text == "-Infinity") {
      visit(each.key, std::numeric_limits<double>::quiet_NaN(), inferred);  // as JSON has them
    }
  });
}

// The values of consecutive steps. run/_metrics.py unpacks these.
struct Stretch {
  int64_t first_step, last_step, first_ns, last_ns;
  int64_t steps, finite, nonfinite;
  double sum, least, most;  // of the finite values

  void extend(const Stretch& later) {
    steps = wrapping_sub(wrapping_add(steps, later.steps), later.first_step == last_step);
    last_step = later.last_step, last_ns = later.last_ns;
    finite = wrapping_add(finite, later.finite);
    nonfinite = wrapping_add(nonfinite, later.nonfinite);
    sum += later.sum, least = std::min(least, later.least), most = std::max(most, later.most);
  }
};

// One name's values. When it has too many stretches, neighbours are joined in pairs.
struct Series {
  static constexpr size_t kMostStretches = 256;

  NameId key = 0;
  bool inferred = false;
  int64_t width = 1;  // the steps in a full stretch
  std::vector<Stretch> stretches;
  double first = 0, last = 0;
  std::optional<int64_t> first_nonfinite_step;
  // The values since the last finite one: how many, and the first one's step and time.
  int64_t streak = 0, streak_step = 0, streak_ns = 0;

  void add(double value, int64_t step, int64_t time_ns, size_t most_stretches) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    Stretch one{step, step, time_ns, time_ns, 1, 1, 0, value, value, value};
    if (std::isfinite(value)) {
      streak = 0;
    } else {
      one = {step, step, time_ns, time_ns, 1, 0, 1, 0, kInfinity, -kInfinity};
      if (!first_nonfinite_step) first_nonfinite_step = step;
      if (streak == 0) streak_step = step, streak_ns = time_ns;
      streak = wrapping_add(streak, 1);
    }
    last = value;
    if (stretches.empty()) {
      first = value;
    } else if (Stretch& latest = stretches.back();
               latest.last_step == step || latest.steps < width) {
      return latest.extend(one);
    }
    if (stretches.size() >= most_stretches) halve();
    stretches.push_back(one);
  }

  void transfer(Archive& archive) {
    using enum journal::field::Series;
    using Numbers = std::array<int64_t, sizeof(Stretch) / sizeof(int64_t)>;
    auto ends = std::bit_cast<std::array<int64_t, 2>>(std::array{first, last});
    std::vector<int64_t> numbers;
    for (const Stretch& each : stretches) {
      for (const int64_t number : std::bit_cast<Numbers>(each)) numbers.push_back(number);
    }
    archive(kKey, key, kInferred, inferred, kWidth, width, kStretches, numbers, kEnds, ends);
    archive(kFirstNonfiniteStep, first_nonfinite_step, kStreak, streak);
    archive(kStreakStep, streak_step, kStreakNs, streak_ns);
    if (!archive.loading()) return;
    first = std::bit_cast<double>(ends[0]), last = std::bit_cast<double>(ends[1]);
    stretches.clear();
    for (Numbers each; (stretches.size() + 1) * each.size() <= numbers.size();) {
      std::copy_n(&numbers[stretches.size() * each.size()], each.size(), each.begin());
      stretches.push_back(std::bit_cast<Stretch>(each));
      archive.require(stretches.back().finite >= 0 && stretches.back().nonfinite >= 0);
    }
    archive.require(!stretches.empty() && stretches.size() <= kMostStretches);
  }

 private:
  void halve() {
    for (size_t i = 0; i < stretches.size(); ++i) {
      i % 2 == 0 ? void(stretches[i / 2] = stretches[i]) : stretches[i / 2].extend(stretches[i]);
    }
    stretches.resize((stretches.size() + 1) / 2);
    width = wrapping_add(width, width);
  }
};

// All that one process has logged, in bounded memory, and what is needed to add up the ranks'.
struct Metrics {
  static constexpr size_t kMostReadings = 64;

  std::vector<Series> series;
  bool omitted = false;     // some readings, as there were too many names
  std::string layout;       // the attributes of the latest RANK_LAYOUT
  int64_t training_ns = 0;  // when the latest of its trainings began

  bool empty() const { return series.empty() && layout.empty(); }

  // Takes a single event. Only rank 0's series are drawn, so the others' can be coarse.
  [[gnu::noinline]] void add(Event event, const Span* around, const Names& names, uint32_t rank) {
    const std::string_view text = names[event.name];
    if (text == "RANK_LAYOUT") layout = event.attributes;
    if (text == "NEW_TRAINING") training_ns = event.time_ns;
    for_each_metric(event, names, [&](NameId key, double value, bool inferred) {
      if ((is_in_validation(around) || value < 0) && is_work(names[key])) return;
      if (Series* const own = series_of(key, inferred, names)) {
        own->add(value, event.step, event.time_ns, Series::kMostStretches / (rank == 0 ? 1 : 4));
      }
    });
  }

  void transfer(Archive& archive) {
    using enum journal::field::Metrics;
    archive(kSeries, series, kOmitted, omitted, kLayout, layout, kTrainingNs, training_ns);
  }

 private:
  Series* series_of(NameId key, bool inferred, const Names& names) {
    for (Series& each : series) {
      if (each.key == key && each.inferred == inferred) return &each;
    }
    if (series.size() >= kMostReadings && !is_work(names[key]) && names[key] != "loss") {
      omitted = true;
      return nullptr;
    }
    Series& added = series.emplace_back();
    added.key = key, added.inferred = inferred;
    return &added;
  }
};

}  // namespace stepring::spans
