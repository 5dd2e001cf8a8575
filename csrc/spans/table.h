// Every finished span of a stream, as rows.
#pragma once

#include "spans/pass.h"

namespace stepring::spans {

class Table {
 public:
  struct Row {
    int64_t start_ns;
    int64_t duration_ns;
    int64_t step;
    int32_t name;
    int32_t status;
  };

  Table(const std::string& run_path, const std::string& stream) : pass_(run_path, stream, *this) {
    while (pass_.advance()) {
    }
  }

  const Pass<Table>& pass() const { return pass_; }
  const std::vector<Row>& rows() const { return rows_; }

  void on_chunk() {}
  void on_event(const Event&, const Span*) {}
  void on_span(const Span& span, const Ending& ending) {
    rows_.push_back({span.start_ns, wrapping_sub(ending.time_ns, span.start_ns), span.step,
                     static_cast<int32_t>(span.name), static_cast<int32_t>(ending.status)});
  }

 private:
  Pass<Table> pass_;
  std::vector<Row> rows_;
};

}  // namespace stepring::spans
