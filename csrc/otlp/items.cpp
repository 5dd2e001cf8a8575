#include "otlp/items.h"

#include <charconv>

namespace stepring::otlp {

void Source::begin(int field, std::string_view run) {
  field_ = field;
  run_hash_ = spans::hash_text(run);
  set_steps(kNoStep, kNoStep);
}

void Source::set_steps(int64_t step, int64_t global_step) {
  step_ = step;
  global_step_ = global_step;
  trace_ = spans::trace_id(run_hash_, step, 0);
  step_pairs_.end_at(detail::put_steps(step_pairs_.bytes, field_, step, global_step));
}

void Source::set_track(Track track) {
  track_ = track;
  track_pairs_.end_at(detail::put_track(track_pairs_.bytes, field_, track));
}

char* detail::put_flag(char* out, int field, std::string_view key) {
  Attribute yes;
  yes.type = Type::kTrue;
  return put_attribute(out, field, key, yes);
}

char* detail::put_state(char* out, const journal::State& state) {
  const std::string prefix = "stepring.state.";
  if ((state.flags & kStepsGiven) != 0) out = put_flag(out, kLogAttributes, prefix + "steps_given");
  for (size_t i = 0; i < kLossCount; ++i) {
    if (state.losses[i] == 0) continue;
    out = put_integer_pair(out, kLogAttributes, prefix + std::string(kLossNames[i]),
                           static_cast<int64_t>(state.losses[i]));
  }
  return out;
}

char* detail::put_attributes(char* out, int field, const Names& names, std::string_view attributes,
                             std::string_view overridden) {
  for_each_attribute(attributes, [&](const Attribute& attribute) {
    if (!overridden.empty() && find_attribute(overridden, attribute.key)) return;
    out = put_attribute(out, field, names[attribute.key], attribute);
  });
  return out;
}

char* detail::put_track(char* out, int field, Track track) {
  if (const auto thread = static_cast<uint32_t>(track)) {
    out = put_integer_pair(out, field, "thread.id", thread);
  }
  if (const auto task = static_cast<int64_t>(track >> 32)) {
    out = put_integer_pair(out, field, "stepring.task", task);
  }
  return out;
}

char* detail::put_status(char* out, int field, Status status) {
  if (status == Status::kOk) return out;
  return put_text_pair(out, field, "stepring.status", kStatusNames[static_cast<size_t>(status)]);
}

char* detail::put_link_to_parent(char* out, const Source& source, const spans::Span& span) {
  return put_message(out, 13, [&](char* at) {
    at = put_trace_id(at, 1, source.trace_id(span.parent_step, span.parent_id));
    return put_span_id(at, 2, span.parent_id);
  });
}

char* detail::put_error(char* out, Status status) {
  if (status != Status::kFailed && status != Status::kAborted) return out;
  return put_message(out, 15, [&](char* at) {
    at = put_text(at, 2, kStatusNames[static_cast<size_t>(status)]);
    return put_varint(put_fixed(at, varint_field(3)), 2);  // STATUS_CODE_ERROR
  });
}

std::string encode_resource(const About& about) {
  std::string fields(encode_about(about).size() + 16 * about.size() + 256, '\0');
  char* out = fields.data();
  for (const auto& [key, text] : about) {
    if (key.starts_with('.')) continue;
    int64_t pid = 0;
    if (key == "process.pid") std::from_chars(text.data(), text.data() + text.size(), pid);
    out = pid > 0 ? put_integer_pair(out, 1, key, pid) : put_text_pair(out, 1, key, text);
  }
  return {fields.data(), out};
}

std::string encode_resource(const journal::Reader& process) {
  About about = process.about();
  about.emplace("service.instance.id", process.process());
  about.erase("stepring.rank");
  about.erase("stepring.child");

  char place[256];
  char* out = put_integer_pair(place, 1, "stepring.rank", process.state().rank);
  if ((process.state().flags & kChild) != 0) out = detail::put_flag(out, 1, "stepring.child");
  return encode_resource(about).append(place, out);
}

}  // namespace stepring::otlp
