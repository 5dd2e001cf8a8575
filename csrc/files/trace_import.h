// What the spans of a DFTracer trace mean, and how they become a journal. Files and streams both
// use it. Who each process is, is for the caller to work out.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "files/nester.h"

namespace stepring::files {

// Its name or, if that is an older one of DLIO's, ours.
std::string_view meaning_of(const Slice& slice);

// Puts slices in our words. It remembers the names of files that hashes stand for.
class TraceWords {
 public:
  static constexpr size_t kMaxFiles = 100'000;
  static constexpr size_t kMaxName = 1024;

  void name_file(std::string_view hash, std::string_view name);
  // `slice` has its line's name, and its `args` as attributes. It is then good until the next call.
  void translate(Slice& slice, std::string_view category);

 private:
  std::unordered_map<std::string, std::string> files_;
  std::deque<const std::string*> oldest_first_;  // their keys
  std::string hash_;                             // the latest that was looked up,
  const std::string* file_ = nullptr;            // and what it stands for
  std::string name_;
};

// The slices of one process. Give it each to note() as it comes, and then to write() in order.
class TraceSpans {
 public:
  bool trains = false;
  bool exported = false;          // by stepring
  std::optional<int64_t> end_ns;  // of the process, by its mark

  void note(const Slice& slice);
  std::optional<int64_t> first_ns() const { return first_ns_; }
  // Whether a slice had this meaning, which is one of trace::kCurrentNames.
  bool has(std::string_view meaning) const;

  void write(journal::Appender& appender, Slice& slice);
  void write_ends(journal::Appender& appender, int64_t until_ns);

 private:
  std::optional<int64_t> first_ns_;
  uint32_t meanings_ = 0;  // a bit for each NameId
  uint32_t current_ = 0;   // for these, older names are a second record
  uint64_t background_ = 0;
  Nester nester_;
  std::string name_;
};

// An X, i or M line. Its own values have been checked, and its `args` have not.
struct TraceLine {
  Slice slice;  // kOk if it is an X line. Its track is its thread, and its attributes its `args`.
  bool is_metadata = false;
  std::string_view category;
  uint64_t pid = 0;
  std::string_view id;
};

// Takes the slices of all processes in any order, and then writes one process at a time.
class TraceImport {
 public:
  struct Output {
    journal::Appender& appender;
    std::function<void(int64_t first_ns)> begin;  // before the first slice
    std::function<void(const Slice&)> on_misdated;
  };

  TraceImport(std::shared_ptr<TraceWords> words, Tick tick, size_t memory = Sorter::kMemory)
      : words_(std::move(words)), sorter_(std::move(tick), memory) {}

  // With the line's `id`, only a line that is there twice is a double.
  void add(uint32_t process, Slice& slice, std::string_view id);

  // From now on, take() knows the lines with this host and pid for this process's.
  void follow(std::string_view host, uint64_t pid, uint32_t process,
              std::shared_ptr<TraceSpans> spans);
  void follow_none();
  // Notes and adds a line that is plain and tells nothing new of who its process is. For any other
  // it returns false, having done nothing.
  bool take(TraceLine& line);

  // A time within a year of most slices, and of all those and the `marks` if there is such a one.
  // 0 if there is no slice.
  int64_t middle_ns(const std::vector<int64_t>& marks);
  // Call it in the order of the processes' numbers. Returns how many slices were doubles.
  uint64_t write(uint32_t process, TraceSpans& spans, int64_t middle_ns, const Output& output);

 private:
  struct Followed {
    uint32_t process;
    std::shared_ptr<TraceSpans> spans;
  };

  const Followed* process_of(const TraceLine& line);
  bool take_file(const TraceLine& line);

  std::shared_ptr<TraceWords> words_;
  Sorter sorter_;
  std::optional<Sorter::Cursor> cursor_;
  std::unordered_map<std::string, Followed> followed_;  // by pid and host
  int64_t first_ns_ = INT64_MAX;
  int64_t last_ns_ = 0;
  std::string key_;
  Value::Spare spare_;
  struct {  // as nearly every line is of the process of the one before
    const Followed* followed = nullptr;
    uint64_t pid = 0;
    bool hashed = false;
    Value::Type type = Value::kNull;
    int64_t integer = 0;
    std::string text;
  } latest_;
  std::string packed_;
};

}  // namespace stepring::files
