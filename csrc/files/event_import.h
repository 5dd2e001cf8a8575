// Takes event lines in any order, and writes a stream for each process.
#pragma once

#include <unordered_map>

#include "base/about.h"
#include "files/fields.h"
#include "files/sorter.h"

namespace stepring::files {

// Its values have been checked.
struct EventLine {
  Event event;  // with no name and no attributes
  std::string_view name;
  uint32_t rank = 0;
  std::optional<std::string_view> process;
  uint64_t missing_before = 0;
  bool sample = false;
  Fields attributes;
  Fields about;  // texts
  Fields state;  // integers, from 0

  // All but its time and its source.
  std::string_view pack(std::string& buffer) const;
  void unpack(std::string_view packed);
};

class EventImport {
 public:
  // The lines of one process or, where they name none, of one rank. Samples are apart.
  struct Source {
    uint32_t number;
    std::optional<std::string> name;
    bool samples;
    uint64_t exports = 0;  // how many times a description that stepring wrote came up
    bool has_span_ids = false;
    int64_t latest_ns = 0;
    About about = {};
  };

  // Where a line was: the numbers of its file, and in it. Each line's is after the one before.
  struct Place {
    int64_t file;
    int64_t line;
  };

  struct Counts {
    uint64_t events = 0;
    uint64_t samples = 0;
    uint64_t doubled = 0;
    uint64_t out_of_order = 0;
  };

  struct Output {
    // A new stream, which begins with the source's event of this index. The one before is done
    // with.
    std::function<journal::Appender&(const Source&, uint64_t index, const About&)> open;
    std::function<std::pair<std::string, std::string>(std::string_view metric)> unit_and_kind;
    std::function<std::optional<double>(std::string_view)> number_in;
  };

  explicit EventImport(const Tick& tick, size_t memory = Sorter::kMemory)
      : tick_(tick), sorter_(tick, memory) {}

  void add(EventLine& line, Place place);

  // One time in the wrong unit would add decades to the job. `tell` gets each, in the order of
  // adding.
  void leave_out_misdated(const std::function<void(Place)>& tell);
  // Of the first and the last line that is kept. Nothing if there is none.
  std::optional<std::pair<int64_t, int64_t>> times() const;

  void write(const Output& output);
  const Counts& counts() const { return counts_; }

 private:
  Source& source_of(const EventLine& line);

  Tick tick_;
  Sorter sorter_;
  std::vector<Source> sources_;
  std::unordered_map<std::string, uint32_t> numbers_;  // of sources, by their keys
  std::string key_;
  std::string packed_;
  int64_t first_ns_ = INT64_MAX;
  int64_t last_ns_ = INT64_MIN;
  Counts counts_;
};

}  // namespace stepring::files
