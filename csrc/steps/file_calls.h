// The POSIX calls of a process that DFTracer traced, a stretch of time after another.
#pragma once

#include <map>

#include "spans/pass.h"
#include "spans/phases.h"

namespace stepring::spans {

class FileCalls {
 public:
  struct Row {
    int64_t start_ns;
    int64_t duration_ns;
    int64_t result;  // for a read or a write, its bytes; -1 if it failed or the trace does not say
    uint32_t thread;
    uint16_t kind;    // of those given
    uint16_t during;  // kInData or kInCheckpoint if the process had that span open
  };

  // Calls of other names than those in `kinds` are left out.
  FileCalls(const std::string& run_path, const std::string& stream,
            std::map<std::string, uint16_t, std::less<>> kinds)
      : kinds_(std::move(kinds)), pass_(run_path, stream, *this) {}

  // Those that began in the stretch. The next must not begin earlier.
  std::vector<Row> between(int64_t from_ns, int64_t until_ns) {
    from_ns_ = from_ns;
    std::erase_if(rows_, [&](const Row& row) { return row.start_ns < from_ns; });
    while (read_ns_ < until_ns && pass_.advance()) {
    }
    pass_.rest();
    std::vector<Row> found = rows_;
    std::erase_if(found, [&](const Row& row) { return row.start_ns >= until_ns; });
    return found;
  }

  void on_chunk() {}

  void on_event(const Event& event, const Span* span) {
    read_ns_ = std::max(read_ns_, event.time_ns);
    if (event.kind == Kind::kStart && span != nullptr) count(*span, 1);
  }

  void on_span(const Span& span, const Ending& ending) {
    count(span, -1);
    const Names& names = pass_.names();
    const auto kind = kinds_.find(names[span.name]);
    if (kind == kinds_.end() || span.start_ns < from_ns_) return;
    bool posix = false;
    int64_t result = -1;
    for_each_attribute(span.attributes, [&](const Attribute& each) {
      const std::string_view key = names[each.key];
      if (key == "dftracer.cat") posix = each.text == "POSIX" || each.text == "posix";
      if (key == "ret" && each.type == Type::kInteger) result = each.integer;
    });
    if (!posix) return;
    const Phase during = saving_ > 0 ? kInCheckpoint : waiting_ > 0 ? kInData : kBetween;
    rows_.push_back({span.start_ns, wrapping_sub(ending.time_ns, span.start_ns), result,
                     static_cast<uint32_t>(span.track), kind->second,
                     static_cast<uint16_t>(during)});
  }

 private:
  void count(const Span& span, int change) {
    if (span.name == name::kCheckpoint) saving_ += change;
    if (span.name == name::kData && !span.in_validation) waiting_ += change;
  }

  const std::map<std::string, uint16_t, std::less<>> kinds_;
  Pass<FileCalls> pass_;
  std::vector<Row> rows_;
  int64_t from_ns_ = 0;
  int64_t read_ns_ = INT64_MIN;
  int64_t saving_ = 0;
  int64_t waiting_ = 0;
};

}  // namespace stepring::spans
