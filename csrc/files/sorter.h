// Sorts more records than memory holds, in a temporary file under TMPDIR.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <future>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace stepring::files {

inline constexpr int64_t kYearNs = int64_t{366} * 86'400 * 1'000'000'000;

struct SortError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Is called every few milliseconds during long work, and may end it by throwing.
using Tick = std::function<void()>;

// Any call can throw SortError. Add all records before reading any.
class Sorter {
 public:
  static constexpr size_t kMemory = 16 << 20;

  // No two records may have the same.
  struct Key {
    uint32_t source;
    int64_t time_ns;
    int64_t second;
    int64_t third;

    auto operator<=>(const Key&) const = default;
  };

  // Goes through the records in the order of their keys.
  class Cursor;

  explicit Sorter(Tick tick, size_t memory = kMemory) : tick_(std::move(tick)), memory_(memory) {}
  Sorter(const Sorter&) = delete;
  ~Sorter();

  void add(const Key& key, std::string_view record);
  uint64_t count() const { return count_; }
  // Of the times of all sources. There is a record.
  int64_t median_ns();

 private:
  struct Entry {
    Key key;
    uint32_t offset;
    uint32_t size;
  };

  struct Batch {
    std::vector<Entry> entries;
    std::string records;

    void sort();
  };

  void begin_spill();
  void end_spill();
  void spill();
  void write_out(std::string_view bytes);
  void read_back(uint64_t offset, char* out, size_t size) const;

  Tick tick_;
  size_t memory_;
  uint64_t count_ = 0;
  Batch batch_;
  std::future<void> spilling_;  // on a thread, which has all that follows to itself
  Batch full_;
  int file_ = -1;
  uint64_t file_size_ = 0;
  std::vector<uint64_t> run_ends_;  // the file is sorted runs, of an Entry and its record in turn
};

class Sorter::Cursor {
 public:
  explicit Cursor(Sorter& sorter);
  Cursor(const Cursor&) = delete;

  bool done() const { return entry_ == nullptr; }
  bool is_at(uint32_t source) const { return !done() && key().source == source; }
  // Both are good until next().
  const Key& key() const { return entry_->key; }
  std::string_view record() const { return record_; }
  void next();

 private:
  struct Run {
    uint64_t offset;  // of what has not been taken
    uint64_t end;
    std::string buffer = {};
    std::string_view buffered = {};
    Entry entry = {};
  };

  std::string_view take(Run& run, size_t size);
  bool take_entry(Run& run);
  void arrive();

  Sorter& sorter_;
  const Entry* entry_ = nullptr;
  std::string_view record_;
  size_t position_ = 0;
  std::vector<Run> runs_;
  Run* current_ = nullptr;
  std::vector<Run*> waiting_;  // a heap of the others
  std::string large_;          // a record that is larger than a run's buffer
};

// Finds exact duplicates among sorted records, which can only be among those with the same times.
class Doubles {
 public:
  bool is_repeat(int64_t start_ns, int64_t end_ns, std::string_view record);

 private:
  std::pair<int64_t, int64_t> times_{INT64_MIN, INT64_MIN};
  std::string first_;
  std::set<std::string> others_;
};

}  // namespace stepring::files
