#include "receive/request.h"

#include <algorithm>
#include <charconv>

#include "base/wire.h"
#include "receive/schema.h"
#include "samples/origin.h"

namespace stepring::receive {
namespace {

using namespace protobuf;

constexpr uint64_t kMaxNumber = (uint64_t{1} << 62) - 1;  // so that sums of times or counts fit
constexpr std::string_view kStatePrefix = "stepring.state.";

struct LogRecord {
  std::string_view name;
  uint64_t time_ns = 0;
  std::string_view trace_id;
  std::string_view span_id;
};

std::string_view text_of(const Value& value) {
  const auto* const text = std::get_if<std::string_view>(&value);
  return text != nullptr ? *text : std::string_view();
}

bool is_true(const Value& value) { return value == Value(true); }

// A resource's values are kept as text, so 0 and false are names too.
bool is_name(const Value& value) { return value != Value() && value != Value(std::string_view()); }

template <typename Visit>
void for_each_record(std::string_view resource_logs, Visit&& visit) {
  for_each_of(resource_logs, 2, [&](std::string_view scope) { for_each_of(scope, 2, visit); });
}

LogRecord read_fields(std::string_view message, Pairs& attributes) {
  LogRecord log;
  Value body;
  uint64_t observed_ns = 0;
  attributes.clear();
  for_each_field(message, [&](const Field& field) {
    if (field.tag == tag(1, kFixed64)) log.time_ns = field.number;
    if (field.tag == tag(5, kSized)) merge_value(field.bytes, body);
    if (field.tag == tag(6, kSized)) attributes.add(field.bytes);
    if (field.tag == tag(9, kSized)) log.trace_id = field.bytes;
    if (field.tag == tag(10, kSized)) log.span_id = field.bytes;
    if (field.tag == tag(11, kFixed64)) observed_ns = field.number;
    if (field.tag == tag(12, kSized)) log.name = field.bytes;
  });
  attributes.merge_repeats();
  if (!text_of(body).empty()) log.name = text_of(body);
  if (log.time_ns == 0) log.time_ns = observed_ns;
  return log;
}

void take_step(Pairs& attributes, Record& record) {
  const Value global = attributes.get("global_step");
  Value given = attributes.take("stepring.step");
  if (given == Value() && !record.sequence) given = global;
  const std::optional<uint64_t> number = whole(given, kMaxStep);
  record.bad_step = !number && given != Value();
  if (!number) return;
  const int64_t step = record.event.step = static_cast<int64_t>(*number);
  if (global == given || global == Value(step) || global == Value(static_cast<double>(step)) ||
      (step <= 1 && global == Value(step == 1))) {
    attributes.take("global_step");  // it says nothing more
  }
}

Track take_track(Pairs& attributes) {
  const uint64_t thread = whole(attributes.take("thread.id"), UINT64_MAX).value_or(0);
  const uint64_t task = whole(attributes.take("stepring.task"), UINT32_MAX).value_or(0);
  return task << 32 | static_cast<uint32_t>(thread ^ thread >> 32);
}

Status take_status(Pairs& attributes) {
  const auto found = std::ranges::find(kStatusNames, text_of(attributes.take("stepring.status")));
  return found == kStatusNames.end() ? Status::kOk
                                     : static_cast<Status>(found - kStatusNames.begin());
}

void take_state(Pairs& attributes, Record& record) {
  attributes.take_if([&](const Pair& pair) {
    if (!pair.key.starts_with(kStatePrefix)) return false;
    const std::string_view key = pair.key.substr(kStatePrefix.size());
    const uint64_t count = whole(pair.value, kMaxNumber).value_or(is_true(pair.value));
    if (key == "steps_given") record.steps_given = count != 0;
    for (size_t i = 0; i < kLossCount; ++i) {
      if (key == kLossNames[i]) record.losses[i] = count;
    }
    return true;
  });
}

}  // namespace

Request::Request(std::string_view bytes_untrusted, size_t max_records) {
  if (!is_logs_request(bytes_untrusted)) throw Malformed("this is no OTLP request for logs");
  size_t count = 0;
  for_each_of(bytes_untrusted, 1, [&](std::string_view resource_logs) {
    ++count;
    for_each_record(resource_logs, [&](std::string_view) { ++count; });
  });
  if (count > max_records) throw TooManyRecords("the request has too many records");
  records_.reserve(count);
  for_each_of(bytes_untrusted, 1, [&](std::string_view resource_logs) {
    read_resource(resource_logs);
    for_each_record(resource_logs, [&](std::string_view record) { read_record(record); });
  });
}

void Request::read_resource(std::string_view resource_logs) {
  pending_.clear();
  Resource& resource = resources_.emplace_back();
  for_each_of(resource_logs, 1, [&](std::string_view message) {
    resource.encoded += message;
    for_each_of(message, 1, [&](std::string_view pair) { pending_.add(pair); });
  });
  pending_.merge_repeats();
  resource.rank =
      static_cast<uint32_t>(whole(pending_.take("stepring.rank"), INT32_MAX).value_or(0));
  resource.child = is_true(pending_.take("stepring.child"));
  resource.samples = is_name(pending_.get(samples::kExportedGap));
  resource.named =
      is_name(pending_.get("stepring.run")) && is_name(pending_.get("service.instance.id"));
  resource.attributes = keep_pending();
}

void Request::read_record(std::string_view log_record) {
  const LogRecord log = read_fields(log_record, pending_);
  const bool of_samples = resources_.back().samples;
  if (is_true(pending_.get("stepring.synthetic"))) {
    if (!of_samples) return;
    pending_.take("stepring.synthetic");
  }
  if (log.name.empty() || log.time_ns == 0 || log.time_ns > kMaxNumber) {
    ++unusable_;
    return;
  }
  Record record;
  record.name = log.name;
  record.event.time_ns = static_cast<int64_t>(log.time_ns);
  if (of_samples && log.name != samples::kDefinition) record.event.kind = Kind::kSample;
  record.resource = resources_.size() - 1;
  const Value sequence = pending_.take("stepring.sequence");
  if (resources_.back().named) record.sequence = whole(sequence, kMaxNumber);

  // In stepring's own format these three keys may be the program's.
  record.hyperpod = !record.sequence || (pending_.has("job_name") && pending_.has("trace_id") &&
                                         pending_.has("span_id"));
  const auto take_id = [&](std::string_view key) {
    return record.hyperpod ? pending_.take(key) : Value();
  };
  const Value job = take_id("job_name"), trace = take_id("trace_id"), span = take_id("span_id");

  take_step(pending_, record);
  if (log.name.ends_with("_START") || log.name.ends_with("_END")) {
    record.event.span_id = span_id(span, log.span_id);
  }
  if (record.event.span_id != 0 && log.name == "BATCH_END") {
    record.event.step = kNoStep;  // it has its START's
  }
  record.event.track = take_track(pending_);
  record.event.status = take_status(pending_);
  take_state(pending_, record);
  record.attributes = keep_pending();

  Origin origin{record.resource, record.sequence.has_value(), {}, {}, {}};
  if (!origin.numbered) {
    origin.job = job;
    origin.trace = trace;
    if (!is_set(trace)) origin.own_trace = log.trace_id;
  }
  if (stretches_.empty() || stretches_.back().origin != origin) {
    stretches_.push_back({origin, {records_.size(), records_.size()}});
  }
  ++stretches_.back().records.second;
  records_.push_back(record);
}

// For the record that is about to be added. One that is left to derive_span_ids() is not 0.
uint64_t Request::span_id(const Value& attribute, std::string_view own) {
  if (!is_set(attribute)) {
    return own.size() == 8 ? __builtin_bswap64(load<uint64_t>(own.data())) : 0;
  }
  const auto* const integer = std::get_if<int64_t>(&attribute);
  const std::string digits = integer != nullptr ? std::to_string(*integer) : "";
  const std::string_view text = integer != nullptr ? digits : text_of(attribute);
  uint64_t id = 0;
  if (text.size() == 16 && std::from_chars(text.begin(), text.end(), id, 16).ptr == text.end()) {
    return id;
  }
  odd_span_ids_.emplace_back(records_.size(), attribute);
  return 1;
}

Range Request::keep_pending() {
  const size_t first = pairs_.size();
  pairs_.insert(pairs_.end(), pending_.all().begin(), pending_.all().end());
  return {first, pairs_.size()};
}

}  // namespace stepring::receive
