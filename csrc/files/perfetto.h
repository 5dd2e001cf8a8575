// Writes the packets of a Perfetto trace.
#pragma once

#include <map>
#include <span>

#include "files/slice_reader.h"

namespace stepring::files {

// Events of one track that have the same time are taken in the order of writing.
class PerfettoTrace {
 public:
  explicit PerfettoTrace(Write write);

  // Returns its id, which is never 0. Its children are shown by their `order`, and those of one
  // name as one. With a `unit`, even an empty one, it is a track for count().
  uint64_t track(std::string_view name, uint64_t parent, uint64_t order,
                 std::optional<std::string_view> unit = {});
  void count(uint64_t track, int64_t time_ns, double value);

  // `slices` are in order of start, the longest first.
  void add_row(std::string_view title, uint64_t parent, uint64_t order, std::span<Slice> slices);
  // A row for each of its threads, and for their tasks.
  void add_process(uint64_t parent, const SliceSource& source, const Advance& advance);

  void flush();

 private:
  class Rows;
  using Interned = std::map<std::string, uint64_t, std::less<>>;

  // A single event needs no end().
  void begin(uint64_t track, const Slice& slice);
  void end(uint64_t track, int64_t time_ns);
  uint64_t intern(Interned& table, uint32_t field, std::string_view name);
  void add_packet(std::string_view fields);
  template <typename Fill>
  void add_event(int64_t time_ns, size_t most_bytes, Fill&& fill);

  Write write_;
  std::string out_;
  std::string packet_;
  std::string newly_interned_;
  Interned names_;
  Interned keys_;
  uint64_t tracks_ = 0;
};

}  // namespace stepring::files
