// Reads the log records of an OTLP request as events. docs/serve.md says what a sender may put in
// them, and otlp/items.h and otlp/hyperpod.h write them.
#pragma once

#include <stdexcept>

#include "base/event.h"
#include "receive/values.h"

namespace stepring::receive {

struct Malformed : std::runtime_error {
  using runtime_error::runtime_error;
};

struct TooManyRecords : std::runtime_error {
  using runtime_error::runtime_error;
};

// Of a request's records, or of their attributes.
using Range = std::pair<size_t, size_t>;

struct Resource {
  std::string encoded;  // as it came, by which a sender is known again
  Range attributes;     // other than the next two
  uint32_t rank = 0;
  bool child = false;
  bool samples = false;
  bool named = false;  // it says which run and process it is, without which numbers mean nothing
};

struct Record {
  size_t resource = 0;
  std::string_view name;  // with its suffix
  Event event;            // but for its name and attributes, and a kind that the name shows
  Range attributes;
  std::optional<uint64_t> sequence;
  Losses losses{};  // the sender's own, so far
  bool steps_given = false;
  bool hyperpod = false;
  bool bad_step = false;
};

// What records say of the process that they came from. If they are numbered, the resource says all.
struct Origin {
  size_t resource = 0;
  bool numbered = false;
  Value job;
  Value trace;                 // the attribute
  std::string_view own_trace;  // the record's field, if there is no such attribute

  bool operator==(const Origin&) const = default;
};

// Records in a row that have one origin.
struct Stretch {
  Origin origin;
  Range records;
};

class Request {
 public:
  // `bytes_untrusted` outlives it. Each resource counts as a record towards `max_records`.
  // Throws Malformed and TooManyRecords.
  Request(std::string_view bytes_untrusted, size_t max_records);

  // Sets the span ids that came as neither 16 hex digits nor 8 bytes to `id_of(value)`.
  template <typename IdOf>
  void derive_span_ids(IdOf&& id_of) {
    for (const auto& [place, value] : odd_span_ids_) records_[place].event.span_id = id_of(value);
  }

  const std::vector<Stretch>& stretches() const { return stretches_; }
  const std::vector<Record>& records() const { return records_; }
  const std::vector<Resource>& resources() const { return resources_; }
  std::span<const Pair> pairs(Range range) const {
    return std::span(pairs_).subspan(range.first, range.second - range.first);
  }
  // How many records were left out for want of a name or a time.
  uint64_t unusable() const { return unusable_; }

 private:
  void read_resource(std::string_view resource_logs);
  void read_record(std::string_view log_record);
  uint64_t span_id(const Value& attribute, std::string_view own);
  Range keep_pending();

  std::vector<Resource> resources_;
  std::vector<Stretch> stretches_;
  std::vector<Record> records_;
  std::vector<Pair> pairs_;
  std::vector<std::pair<size_t, Value>> odd_span_ids_;
  Pairs pending_;  // of the resource or record that is being read
  uint64_t unusable_ = 0;
};

}  // namespace stepring::receive
