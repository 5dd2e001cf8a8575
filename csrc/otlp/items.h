// Encodes one log record, one span, or the resource that they belong to.
#pragma once

#include "otlp/wire.h"
#include "spans/pass.h"

namespace stepring::otlp {

// A span has the attributes of both its events.
inline constexpr size_t kMaxItemBytes =
    2 * (kMaxAttributeBytes + kMaxAttributes * (kMaxNameBytes + 24)) + 4096;

// What the items of one stream have in common, and what each is likely to share with the last.
class Source {
 public:
  explicit Source(const Names& stream_names) : names(stream_names) {}

  // `field` is that of an item's attributes.
  void begin(int field, std::string_view run);

  [[gnu::always_inline]] spans::TraceId trace_id(int64_t step, uint64_t span) const {
    return step == step_ && step != kNoStep ? trace_ : spans::trace_id(run_hash_, step, span);
  }

  // Before trace_id() and put_place(), for each item.
  [[gnu::always_inline]] void move_to(int64_t step, int64_t global_step, Track track) {
    if (step != step_ || global_step != global_step_) set_steps(step, global_step);
    if (track != track_) [[unlikely]] {
      set_track(track);
    }
  }

  [[gnu::always_inline]] char* put_place(char* out) const {
    return track_pairs_.put(step_pairs_.put(out));
  }

  const Names& names;
  bool synthetic = false;  // its records are no events of the job, as samples are not

 private:
  void set_steps(int64_t step, int64_t global_step);
  void set_track(Track track);

  int field_ = 0;
  uint64_t run_hash_ = 0;
  int64_t step_ = kNoStep;
  int64_t global_step_ = kNoStep;
  Track track_ = 0;
  spans::TraceId trace_{};
  Stencil<64> step_pairs_;
  Stencil<48> track_pairs_;
};

namespace detail {

// Field numbers from opentelemetry/proto/{logs,trace}/v1.
inline constexpr int kItemField = 2;
inline constexpr int kLogAttributes = 6;
inline constexpr int kSpanAttributes = 9;
inline constexpr uint32_t kSampled = 1;

// Writes those of `attributes` whose keys are not in `overridden`.
char* put_attributes(char* out, int field, const Names& names, std::string_view attributes,
                     std::string_view overridden);

// The program's own attribute takes the place of ours.
[[gnu::noinline]] inline bool has_global_step(std::string_view attributes) {
  return find_attribute(attributes, name::kGlobalStep).has_value();
}

[[gnu::always_inline]] inline char* put_steps(char* out, int field, int64_t step,
                                              int64_t global_step) {
  if (step != kNoStep) out = put_integer_pair(out, field, "stepring.step", step);
  if (global_step != kNoStep) out = put_integer_pair(out, field, "global_step", global_step);
  return out;
}

char* put_flag(char* out, int field, std::string_view key);
char* put_track(char* out, int field, Track track);
char* put_status(char* out, int field, Status status);  // unless it is ok

inline char* put_time(char* out, int field, int64_t time_ns) {
  return put_fixed(put_fixed(out, fixed64_field(field)), time_ns);
}

// A log record's time, severity and body.
[[gnu::always_inline]] inline char* put_head(char* out, const Event& event, int64_t time_ns,
                                             std::string_view base, std::string_view suffix) {
  const bool bad = event.status == Status::kFailed || event.name == name::kExceptionDetected ||
                   event.name == name::kProcessLost;
  out = put_time(out, 1, time_ns);
  out = put_varint(put_fixed(out, varint_field(2)), bad ? 17 : 9);
  out = bad ? put_text(out, 3, "ERROR") : put_text(out, 3, "INFO");
  return put_message(out, 5, [&](char* at) { return put_text(at, 1, base, suffix); });
}

// The flags and counts of losses that are not 0. They never go back to it.
char* put_state(char* out, const journal::State& state);

char* put_link_to_parent(char* out, const Source& source, const spans::Span& span);
char* put_error(char* out, Status status);  // if it is one

}  // namespace detail

// `span` is as Pairer gives it; `global_step` is for an event that is not a span's; `new_state` is
// as StateChanges gives it.
inline char* put_log_record(char* start, Source& source, const Event& event,
                            const spans::Span* span, int64_t global_step,
                            const journal::State* new_state) {
  using namespace detail;
  const int64_t step = spans::step_of(event, span);
  if (span != nullptr && event.kind != Kind::kInstant) global_step = span->global_step;
  if (!event.attributes.empty() && has_global_step(event.attributes)) global_step = kNoStep;
  source.move_to(step, global_step, event.track);

  return put_long_message(start, kItemField, [&](char* out) {
    const std::string_view base = source.names[event.name];
    const std::string_view suffix = kKindSuffixes[static_cast<size_t>(event.kind)];
    out = put_head(out, event, event.time_ns, base, suffix);
    if (!event.attributes.empty()) {
      out = put_attributes(out, kLogAttributes, source.names, event.attributes, {});
    }
    out = source.put_place(out);
    if (event.status != Status::kOk) out = put_status(out, kLogAttributes, event.status);
    out = put_integer_pair(out, kLogAttributes, "stepring.sequence",
                           static_cast<int64_t>(event.sequence));
    if (new_state != nullptr) out = put_state(out, *new_state);
    if (source.synthetic) out = put_flag(out, kLogAttributes, "stepring.synthetic");

    // A single event belongs to its step's trace, and to the span around it if that is there too.
    if (span != nullptr && step != kNoStep && span->step != step) span = nullptr;
    if (span != nullptr || step != kNoStep) {
      out = put_fixed(put_fixed(out, fixed32_field(8)), kSampled);
      out = put_trace_id(out, 9,
                         span ? source.trace_id(span->step, span->id) : source.trace_id(step, 0));
    }
    if (span != nullptr) out = put_span_id(out, 10, span->id);
    return put_text(put_time(out, 11, event.time_ns), 12, base, suffix);
  });
}

[[gnu::always_inline]] inline char* put_span(char* start, Source& source, const spans::Span& span,
                                             const spans::Ending& ending) {
  using namespace detail;
  const bool plain = span.attributes.empty() && ending.attributes.empty();
  const bool given =
      !plain && (has_global_step(span.attributes) || has_global_step(ending.attributes));
  source.move_to(span.step, given ? kNoStep : span.global_step, span.track);

  return put_long_message(start, kItemField, [&](char* out) __attribute__((always_inline)) {
    const bool parent_in_trace = span.step != kNoStep && span.step == span.parent_step;
    out = put_trace_id(out, 1, source.trace_id(span.step, span.id));
    out = put_span_id(out, 2, span.id);
    if (parent_in_trace) out = put_span_id(out, 4, span.parent_id);
    out = put_name(out, 5, source.names[span.name]);
    out = put_varint(put_fixed(out, varint_field(6)), 1);  // SPAN_KIND_INTERNAL
    out = put_time(put_time(out, 7, span.start_ns), 8, ending.time_ns);
    if (!plain) [[unlikely]] {
      out = put_attributes(out, kSpanAttributes, source.names, span.attributes, ending.attributes);
      out = put_attributes(out, kSpanAttributes, source.names, ending.attributes, {});
    }
    out = source.put_place(out);
    if (!parent_in_trace && span.parent_id != 0) out = put_link_to_parent(out, source, span);
    if (ending.status != Status::kOk) [[unlikely]] {
      out = put_error(put_status(out, kSpanAttributes, ending.status), ending.status);
    }
    return out;
  });
}

// The Resource message's fields.
std::string encode_resource(const About& about);
std::string encode_resource(const journal::Reader& process);

}  // namespace stepring::otlp
