// A list of numbers that is small, and cheap to copy: a follower keeps several snapshots of it for
// each name of each rank.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace stepring {

// Copies share all but the latest values, and may be used on different threads.
class SharedValues {
 public:
  void push_back(uint64_t value) {
    if (latest_.size() == kBlock) [[unlikely]] {
      seal();
    }
    latest_.push_back(value);
  }

  bool empty() const { return latest_.empty(); }
  uint64_t& back() { return latest_.back(); }

  template <typename Visit>
  void for_each(Visit&& visit) const {
    for (const auto& [shared, wide] : blocks_) {
      const uint32_t* const halves = shared.get();
      if (wide) {
        for (size_t i = 0; i < kBlock; ++i) visit(uint64_t{halves[kBlock + i]} << 32 | halves[i]);
      } else {
        for (size_t i = 0; i < kBlock; ++i) visit(uint64_t{halves[i]});
      }
    }
    for (const uint64_t value : latest_) visit(value);
  }

  std::vector<uint64_t> all() const {
    std::vector<uint64_t> values(blocks_.size() * kBlock + latest_.size());
    for_each([out = values.data()](uint64_t value) mutable { *out++ = value; });
    return values;
  }

 private:
  static constexpr size_t kBlock = 64;

  // The low 32 bits of each value and then, if any needs them, the high.
  struct Block {
    std::shared_ptr<const uint32_t[]> halves;
    bool wide;
  };

  [[gnu::noinline]] void seal() {
    uint64_t bits = 0;
    for (const uint64_t value : latest_) bits |= value;
    const bool wide = bits > UINT32_MAX;
    const auto halves = std::make_shared<uint32_t[]>(kBlock << wide);
    uint32_t* const out = halves.get();
    for (size_t i = 0; i < kBlock; ++i) out[i] = static_cast<uint32_t>(latest_[i]);
    for (size_t i = 0; wide && i < kBlock; ++i) {
      out[kBlock + i] = static_cast<uint32_t>(latest_[i] >> 32);
    }
    blocks_.push_back({halves, wide});
    latest_.clear();
  }

  std::vector<Block> blocks_;
  std::vector<uint64_t> latest_;  // empty only if there are no values
};

}  // namespace stepring
