// The distribution of one name's durations, in bounded memory.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "base/archive.h"
#include "base/shared_values.h"
#include "journal/totals_format.h"

namespace stepring::spans {

// Quantiles are exact up to kExact values, and within 0.8% beyond.
class Durations {
 public:
  static constexpr size_t kExact = 2048;

  [[gnu::always_inline]] void add(uint64_t ns) {
    ++count_;
    total_ += ns;
    least_ = std::min(least_, ns);
    most_ = std::max(most_, ns);
    if (count_ <= kExact) return values_.push_back(ns);
    if (count_ == kExact + 1) [[unlikely]] {
      give_up_values();
    }
    ++counted_in(bucket_of(ns));
  }

  [[gnu::always_inline]] void add_shares(uint64_t ns, uint64_t shares) {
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
      const size_t place = bucket_of(ns) - first_bucket_;
      if (place >= counts_.size() || counts_[place] == 0) return false;
      --counts_[place];
      ++counted_in(bucket_of(ns + more));
    }
    total_ += more;
    most_ = std::max(most_, ns + more);
    return true;
  }

  void merge(Durations other) {
    if (other.count_ > count_) std::swap(*this, other);
    if (other.count_ <= kExact) return other.values_.for_each([&](uint64_t ns) { add(ns); });
    for (size_t i = 0; i < other.counts_.size(); ++i) {
      counted_in(other.first_bucket_ + i) += other.counts_[i];
    }
    count_ += other.count_;
    total_ += other.total_;
    least_ = std::min(least_, other.least_);
    most_ = std::max(most_, other.most_);
  }

  void transfer(Archive& archive) {
    using enum journal::field::Durations;
    // The durations, and past kExact the counts of all buckets from 0.
    std::vector<uint64_t> stored = values_.all();
    stored.insert(stored.end(), first_bucket_, 0);
    stored.insert(stored.end(), counts_.begin(), counts_.end());
    archive(kCount, count_, kTotal, total_, kLeast, least_, kMost, most_, kValues, stored);
    if (!archive.loading()) return;
    const uint64_t held =
        count_ <= kExact ? stored.size() : std::reduce(stored.begin(), stored.end());
    archive.require(held == count_ && (count_ == 0 || least_ <= most_) &&
                    stored.size() <= bucket_of(UINT64_MAX) + 1);
    values_ = {};
    counts_.clear();
    first_bucket_ = 0;
    if (count_ <= kExact) {
      for (const uint64_t ns : stored) values_.push_back(ns);
    } else {
      const auto first = std::ranges::find_if(stored, [](uint64_t count) { return count > 0; });
      first_bucket_ = static_cast<size_t>(first - stored.begin());
      counts_.assign(first, stored.end());
    }
  }

  uint64_t count() const { return count_; }
  uint64_t total() const { return total_; }
  uint64_t most() const { return most_; }

  // How many values are at most `ns`. Past kExact, those within 1.6% above it may be among them.
  uint64_t count_up_to(uint64_t ns) const {
    uint64_t count = 0;
    if (count_ <= kExact) {
      if (ns >= most_) return count_;
      if (ns >= least_) values_.for_each([&](uint64_t value) { count += value <= ns; });
    }
    for (size_t i = 0; i < counts_.size() && first_bucket_ + i <= bucket_of(ns); ++i) {
      count += counts_[i];
    }
    return count;
  }

  // By nearest rank. There is at least one value.
  uint64_t quantile(double q) const { return quantiles<1>({q})[0]; }

  // The same for several, which rise.
  template <size_t kCount>
  std::array<uint64_t, kCount> quantiles(const std::array<double, kCount>& wanted) const {
    std::array<uint64_t, kCount> found;
    std::vector<uint64_t> values = values_.all();
    auto unsorted = values.begin();
    for (size_t i = 0; i < kCount; ++i) {
      const auto rank = std::clamp<uint64_t>(
          static_cast<uint64_t>(std::ceil(wanted[i] * static_cast<double>(count_))), 1, count_);
      if (count_ <= kExact) {
        const auto nth = values.begin() + static_cast<ptrdiff_t>(rank - 1);
        std::nth_element(std::exchange(unsorted, nth), nth, values.end());
      }
      found[i] = count_ <= kExact ? *unsorted : in_buckets(rank);
    }
    return found;
  }

 private:
  uint64_t in_buckets(uint64_t rank) const {
    size_t place = 0;
    for (uint64_t seen = counts_[0]; seen < rank; seen += counts_[place]) ++place;
    const size_t bucket = first_bucket_ + place;
    const size_t shift = std::max<size_t>(bucket / 64, 1) - 1;
    const uint64_t middle = ((bucket - shift * 64) << shift) + (uint64_t{1} << shift) / 2;
    return std::clamp(middle, least_, most_);
  }

  // 64 buckets to each doubling.
  static size_t bucket_of(uint64_t ns) {
    const size_t shift = static_cast<size_t>(std::bit_width(ns | 64)) - 7;
    return shift * 64 + (ns >> shift);
  }

  uint64_t& counted_in(size_t bucket) {
    if (bucket - first_bucket_ >= counts_.size()) [[unlikely]] {
      widen_to(bucket);
    }
    return counts_[bucket - first_bucket_];
  }

  [[gnu::noinline]] void widen_to(size_t bucket) {
    if (counts_.empty()) first_bucket_ = bucket;
    if (bucket >= first_bucket_) return counts_.resize(bucket + 1 - first_bucket_);
    counts_.insert(counts_.begin(), first_bucket_ - bucket, 0);
    first_bucket_ = bucket;
  }

  [[gnu::noinline]] void give_up_values() {
    std::exchange(values_, {}).for_each([&](uint64_t ns) { ++counted_in(bucket_of(ns)); });
  }

  uint64_t count_ = 0;
  uint64_t total_ = 0;
  uint64_t least_ = UINT64_MAX;
  uint64_t most_ = 0;
  SharedValues values_;           // up to kExact
  std::vector<uint64_t> counts_;  // past that, of the buckets from the first that was ever used
  size_t first_bucket_ = 0;
};

}  // namespace stepring::spans
