#include "otlp/hyperpod.h"

namespace stepring::otlp {
namespace {

constexpr int64_t kMillisecond = 1'000'000;
constexpr size_t kMaxJobNameBytes = 512;
constexpr size_t kMaxSyncEnds = 1024;  // as many as the pairer awaits
// On a CHECKPOINT_SYNC_END: the program sends its own CHECKPOINT_ASYNC_END, if it wants one.
constexpr std::string_view kByHand = "hyperpod.by_hand";

// Unsigned, since a time in a damaged journal can be anything.
int64_t plus(int64_t time_ns, int64_t more) {
  return static_cast<int64_t>(static_cast<uint64_t>(time_ns) + static_cast<uint64_t>(more));
}

// The agent orders by millisecond, so within one it may take an END before its START.
int64_t in_later_millisecond(int64_t time_ns, int64_t than_ns) {
  return std::max(time_ns, plus(than_ns - than_ns % kMillisecond, kMillisecond));
}

std::optional<int64_t> given_global_step(std::string_view attributes) {
  const auto given = find_attribute(attributes, name::kGlobalStep);
  return given && given->type == Type::kInteger ? std::optional(given->integer) : std::nullopt;
}

bool more_may_follow(const Names& names, const Event& sync_end) {
  bool found = false;
  for_each_attribute(sync_end.attributes, [&](const Attribute& attribute) {
    found |= attribute.key == name::kBackground || names[attribute.key] == kByHand;
  });
  return found;
}

bool is_reserved(std::string_view key) {
  return key == "job_name" || key == "trace_id" || key == "span_id" || key == "global_step" ||
         key == kByHand;
}

char* put_hex(char* out, uint64_t number) {
  for (int shift = 60; shift >= 0; shift -= 4) *out++ = "0123456789abcdef"[number >> shift & 15];
  return out;
}

}  // namespace

std::optional<HyperPodWire> HyperPodWire::of(const journal::Reader& reader) {
  const std::string_view ranks = lookup(reader.about(), ".hyperpod.ranks");
  if (ranks.empty()) return std::nullopt;
  HyperPodWire wire;
  wire.all_ranks_ = ranks == "all";
  wire.job_name_ =
      cut_utf8(lookup(reader.about(), ".hyperpod.job_name", reader.run()), kMaxJobNameBytes);
  wire.process_hash_ = spans::hash_text(reader.process());
  return wire;
}

HyperPodWire::Place HyperPodWire::place(const Names& names, const Event& event,
                                        const spans::Span* span, int64_t global_step) {
  Place place{event.time_ns, spans::span_id(process_hash_, event.sequence), global_step, false};
  if (event.kind == Kind::kInstant) span = nullptr;
  if (span != nullptr) {
    place.span_id = span->id;
    place.global_step = given_global_step(span->attributes).value_or(span->global_step);
  }
  const bool ends = span != nullptr && event.kind == Kind::kEnd;
  if (ends) place.time_ns = in_later_millisecond(event.time_ns, span->start_ns);
  if (ends && span->name == name::kCheckpointAsync &&
      span->id == spans::span_id(span->parent_id, 1)) {  // it had no START of its own
    place.span_id = span->parent_id;
    const auto sync_end = std::ranges::find(sync_ends_, place.span_id, &Place::span_id);
    if (sync_end != sync_ends_.end()) {
      place.time_ns = in_later_millisecond(event.time_ns, sync_end->time_ns);
      place.global_step = sync_end->global_step;
      sync_ends_.erase(sync_end);
    }
  }

  place.global_step = given_global_step(event.attributes).value_or(place.global_step);
  if (place.global_step == kNoStep) {
    place.global_step = latest_global_step_;
  } else if (!ends && (span == nullptr || !span->in_validation)) {
    latest_global_step_ = place.global_step;
  }

  if (ends && event.name == name::kCheckpointSync && span->name == name::kCheckpoint &&
      event.status == Status::kOk && !span->background_over) {
    place.ends_whole_save = !more_may_follow(names, event);
    if (!place.ends_whole_save) {
      if (sync_ends_.size() == kMaxSyncEnds) sync_ends_.pop_front();
      sync_ends_.push_back(place);
    }
  }
  return place;
}

char* HyperPodWire::put(char* out, const Names& names, const Event& event, const spans::Span* span,
                        const Place& place) const {
  const int64_t step = spans::step_of(event, span);
  out = put_record(out, names, event, step, place, false);
  if (!place.ends_whole_save) return out;
  Event async_end = event;
  async_end.name = name::kCheckpointAsync;
  async_end.attributes = {};
  Place later = place;
  later.time_ns = plus(place.time_ns, kMillisecond);
  return put_record(out, names, async_end, step, later, true);
}

char* HyperPodWire::put_record(char* start, const Names& names, const Event& event, int64_t step,
                               const Place& place, bool made_up) const {
  using namespace detail;
  const spans::TraceId trace = spans::trace_id(process_hash_, kNoStep, 0);
  char hex[48];
  put_hex(put_hex(put_hex(hex, trace.high), trace.low), place.span_id);
  const std::string_view base = names[event.name];
  const std::string_view suffix = kKindSuffixes[static_cast<size_t>(event.kind)];

  return put_message(start, kItemField, [&](char* out) {
    out = put_head(out, event, place.time_ns, base, suffix);
    out = put_text_pair(out, kLogAttributes, "job_name", job_name_);
    out = put_text_pair(out, kLogAttributes, "trace_id", {hex, 32});
    out = put_text_pair(out, kLogAttributes, "span_id", {hex + 32, 16});
    for_each_attribute(event.attributes, [&](const Attribute& attribute) {
      const std::string_view key = names[attribute.key];
      if (!is_reserved(key)) out = put_attribute(out, kLogAttributes, key, attribute);
    });
    out = put_steps(out, kLogAttributes, step, place.global_step);
    out = put_status(put_track(out, kLogAttributes, event.track), kLogAttributes, event.status);
    if (made_up) {
      Attribute yes;
      yes.type = Type::kTrue;
      out = put_attribute(out, kLogAttributes, "stepring.synthetic", yes);
    } else {
      out = put_integer_pair(out, kLogAttributes, "stepring.sequence",
                             static_cast<int64_t>(event.sequence));
    }
    out = put_fixed(put_fixed(out, fixed32_field(8)), kSampled);
    out = put_span_id(put_trace_id(out, 9, trace), 10, place.span_id);
    return put_text(put_time(out, 11, place.time_ns), 12, base, suffix);
  });
}

}  // namespace stepring::otlp
