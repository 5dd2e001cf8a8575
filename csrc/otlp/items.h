// Encodes one log record, one span, or the resource that they belong to.
#pragma once

#include "otlp/wire.h"
#include "spans/pass.h"

namespace stepring::otlp {

// A span has the attributes of both its events.
inline constexpr size_t kMaxItemBytes =
    2 * (kMaxAttributeBytes + kMaxAttributes * (kMaxNameBytes + 24)) + 4096;

// What the items of one stream have in common.
struct Source {
  const Names& names;
  uint64_t run_hash = 0;
};

namespace detail {

// Field numbers from opentelemetry/proto/{logs,trace}/v1.
inline constexpr int kItemField = 2;
inline constexpr int kLogAttributes = 6;
inline constexpr int kSpanAttributes = 9;
inline constexpr uint32_t kSampled = 1;

// Writes those of `attributes` whose keys are not in `overridden`. Sets `has_global_step` if due.
inline char* put_attributes(char* out, int field, const Source& source, std::string_view attributes,
                            std::string_view overridden, bool& has_global_step) {
  for_each_attribute(attributes, [&](const Attribute& attribute) {
    if (!overridden.empty() && find_attribute(overridden, attribute.key)) return;
    has_global_step |= attribute.key == name::kGlobalStep;
    out = put_attribute(out, field, source.names[attribute.key], attribute);
  });
  return out;
}

[[gnu::always_inline]] inline char* put_place(char* out, int field, int64_t step,
                                              int64_t global_step, Track track, Status status) {
  if (step != kNoStep) out = put_integer_pair(out, field, "stepring.step", step);
  if (global_step != kNoStep) out = put_integer_pair(out, field, "global_step", global_step);
  if (const auto thread = static_cast<uint32_t>(track)) {
    out = put_integer_pair(out, field, "thread.id", thread);
  }
  if (const auto task = static_cast<int64_t>(track >> 32)) {
    out = put_integer_pair(out, field, "stepring.task", task);
  }
  if (status != Status::kOk) {
    out = put_text_pair(out, field, "stepring.status", kStatusNames[static_cast<size_t>(status)]);
  }
  return out;
}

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

}  // namespace detail

// `span` is as Pairer gives it; `global_step` is for an event that is not a span's; `news` is as
// News gives it.
inline char* put_log_record(char* start, const Source& source, const Event& event,
                            const spans::Span* span, int64_t global_step,
                            const journal::State* news) {
  using namespace detail;
  return put_message(start, kItemField, [&](char* out) {
    const std::string_view base = source.names[event.name];
    const std::string_view suffix = kKindSuffixes[static_cast<size_t>(event.kind)];
    const int64_t step = spans::step_of(event, span);
    if (span != nullptr && event.kind != Kind::kInstant) global_step = span->global_step;

    out = put_head(out, event, event.time_ns, base, suffix);
    bool given = false;
    if (!event.attributes.empty()) {
      out = put_attributes(out, kLogAttributes, source, event.attributes, {}, given);
    }
    out = put_place(out, kLogAttributes, step, given ? kNoStep : global_step, event.track,
                    event.status);
    out = put_integer_pair(out, kLogAttributes, "stepring.sequence",
                           static_cast<int64_t>(event.sequence));
    if (news != nullptr) out = put_state(out, *news);

    // A single event belongs to its step's trace, and to the span around it if that is there too.
    if (span != nullptr && step != kNoStep && span->step != step) span = nullptr;
    if (span != nullptr || step != kNoStep) {
      out = put_fixed(put_fixed(out, fixed32_field(8)), kSampled);
      out = put_trace_id(out, 9,
                         span ? spans::trace_id(source.run_hash, span->step, span->id)
                              : spans::trace_id(source.run_hash, step, 0));
    }
    if (span != nullptr) out = put_span_id(out, 10, span->id);
    return put_text(put_time(out, 11, event.time_ns), 12, base, suffix);
  });
}

inline char* put_span(char* start, const Source& source, const spans::Span& span,
                      const spans::Ending& ending) {
  using namespace detail;
  return put_message(start, kItemField, [&](char* out) {
    const bool parent_in_trace = span.step != kNoStep && span.step == span.parent_step;
    out = put_trace_id(out, 1, spans::trace_id(source.run_hash, span.step, span.id));
    out = put_span_id(out, 2, span.id);
    if (parent_in_trace) out = put_span_id(out, 4, span.parent_id);
    out = put_text(out, 5, source.names[span.name]);
    out = put_varint(put_fixed(out, varint_field(6)), 1);  // SPAN_KIND_INTERNAL
    out = put_time(put_time(out, 7, span.start_ns), 8, ending.time_ns);
    bool given = false;
    if (!span.attributes.empty() || !ending.attributes.empty()) {
      out = put_attributes(out, kSpanAttributes, source, span.attributes, ending.attributes, given);
      out = put_attributes(out, kSpanAttributes, source, ending.attributes, {}, given);
    }
    out = put_place(out, kSpanAttributes, span.step, given ? kNoStep : span.global_step, span.track,
                    ending.status);
    if (span.parent_id != 0 && !parent_in_trace) {
      out = put_message(out, 13, [&](char* at) {
        at =
            put_trace_id(at, 1, spans::trace_id(source.run_hash, span.parent_step, span.parent_id));
        return put_span_id(at, 2, span.parent_id);
      });
    }
    if (ending.status == Status::kFailed || ending.status == Status::kAborted) {
      out = put_message(out, 15, [&](char* at) {
        at = put_text(at, 2, kStatusNames[static_cast<size_t>(ending.status)]);
        return put_varint(put_fixed(at, varint_field(3)), 2);  // STATUS_CODE_ERROR
      });
    }
    return out;
  });
}

// The Resource message's fields.
std::string encode_resource(const journal::Reader& reader);

}  // namespace stepring::otlp
