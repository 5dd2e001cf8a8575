// The distribution of one name's durations, in bounded memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "base/archive.h"
#include "journal/totals_format.h"

namespace stepring::spans {

// Quantiles are exact up to kExact values, and within 0.8% beyond.
class Durations {
 public:
  static constexpr size_t kExact = 2048;

  void add(uint64_t ns) {
    ++count_;
    total_ += ns;
    least_ = std::min(least_, ns);
    most_ = std::max(most_, ns);
    if (count_ <= kExact) return values_.push_back(ns);
    if (count_ == kExact + 1) {
      for (const uint64_t value : std::exchange(values_, {})) tally(value);
    }
    tally(ns);
  }

  void add_shares(uint64_t ns, uint64_t shares) {
    if (shares == 1) [[likely]] {
      return add(ns);
    }
    for (uint64_t i = 0; i < shares; ++i) add(ns / shares + (i < ns % shares));
  }

  // Adds `more` to the latest value, which was `ns`. False if there is no such value.
  bool lengthen(uint64_t ns, uint64_t more) {
    if (count_ <= kExact) {
      if (values_.empty() || values_.back() != ns) return false;
      values_.back() += more;
    } else {
      if (bucket_of(ns) >= values_.size() || values_[bucket_of(ns)] == 0) return false;
      --values_[bucket_of(ns)];
      tally(ns + more);
    }
    total_ += more;
    most_ = std::max(most_, ns + more);
    return true;
  }

  void merge(Durations other) {
    if (other.count_ > count_) std::swap(*this, other);
    if (other.count_ <= kExact) {
      for (const uint64_t value : other.values_) add(value);
      return;
    }
    values_.resize(std::max(values_.size(), other.values_.size()));
    for (size_t i = 0; i < other.values_.size(); ++i) values_[i] += other.values_[i];
    count_ += other.count_;
    total_ += other.total_;
    least_ = std::min(least_, other.least_);
    most_ = std::max(most_, other.most_);
  }

  void transfer(Archive& archive) {
    using enum journal::field::Durations;
    archive(kCount, count_, kTotal, total_, kLeast, least_, kMost, most_, kValues, values_);
    const uint64_t held =
        count_ <= kExact ? values_.size() : std::reduce(values_.begin(), values_.end());
    archive.require(held == count_ && (count_ == 0 || least_ <= most_) &&
                    values_.size() <= bucket_of(UINT64_MAX) + 1);
  }

  uint64_t count() const { return count_; }
  uint64_t total() const { return total_; }
  uint64_t most() const { return most_; }

  // How many values are at most `ns`. Past kExact, those within 1.6% above it may be among them.
  uint64_t count_up_to(uint64_t ns) const {
    if (count_ <= kExact) {
      return static_cast<uint64_t>(std::count_if(values_.begin(), values_.end(),
                                                 [=](uint64_t value) { return value <= ns; }));
    }
    const auto buckets = static_cast<ptrdiff_t>(std::min(bucket_of(ns) + 1, values_.size()));
    return std::accumulate(values_.begin(), values_.begin() + buckets, uint64_t{0});
  }

  // By nearest rank. There is at least one value.
  uint64_t quantile(double q) const {
    const auto rank = std::clamp<uint64_t>(
        static_cast<uint64_t>(std::ceil(q * static_cast<double>(count_))), 1, count_);
    if (count_ <= kExact) {
      std::vector<uint64_t> sorted = values_;
      const auto nth = sorted.begin() + static_cast<ptrdiff_t>(rank - 1);
      std::nth_element(sorted.begin(), nth, sorted.end());
      return *nth;
    }
    size_t bucket = 0;
    for (uint64_t seen = values_[0]; seen < rank; seen += values_[bucket]) ++bucket;
    const size_t shift = std::max<size_t>(bucket / 64, 1) - 1;
    const uint64_t middle = ((bucket - shift * 64) << shift) + (uint64_t{1} << shift) / 2;
    return std::clamp(middle, least_, most_);
  }

 private:
  // 64 buckets to each doubling.
  static size_t bucket_of(uint64_t ns) {
    const size_t shift = static_cast<size_t>(std::bit_width(ns | 64)) - 7;
    return shift * 64 + (ns >> shift);
  }

  void tally(uint64_t ns) {
    const size_t bucket = bucket_of(ns);
    if (bucket >= values_.size()) values_.resize(bucket + 1);
    ++values_[bucket];
  }

  uint64_t count_ = 0;
  uint64_t total_ = 0;
  uint64_t least_ = UINT64_MAX;
  uint64_t most_ = 0;
  std::vector<uint64_t> values_;  // the durations, and past kExact the counts of the buckets
};

}  // namespace stepring::spans
