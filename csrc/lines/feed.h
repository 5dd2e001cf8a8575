// Formats a stream as event lines: one JSON object a line, in ASCII.
#pragma once

#include "samples/origin.h"
#include "spans/pass.h"
#include "spans/state_changes.h"

namespace stepring::lines {

class Feed {
 public:
  Feed(const std::string& run_path, const std::string& stream) : pass_(run_path, stream, *this) {}

  // Some more whole lines; none if there is nothing new. Good until the next call.
  std::string_view next();

  uint64_t cursor() const { return pass_.reader().cursor(); }
  bool ended() const { return pass_.ended(); }

  void on_chunk();
  void on_event(const Event& event, const spans::Span* span);
  void on_sample(const Event& event) { on_event(event, nullptr); }
  void on_span(const spans::Span&, const spans::Ending&) {}

 private:
  void add_attributes(std::string_view attributes);
  void add_process();
  void add_state(const journal::State& state);

  spans::Pass<Feed> pass_;
  std::string identity_;  // the keys that every line of the chunk has
  std::string out_;
  spans::StateChanges state_changes_;
  std::optional<samples::Origin> samples_;
  std::optional<uint64_t> expected_;  // the next event's number, if none is missing
};

}  // namespace stepring::lines
