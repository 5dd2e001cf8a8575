#include "lines/feed.h"

#include "lines/json.h"

namespace stepring::lines {
namespace {

void add_text(std::string& out, std::string_view text, std::string_view suffix = {}) {
  add_escaped(out += '"', text, ShortEscapes::kFew);
  out += suffix;
  out += '"';
}

void add_float(std::string& out, double value) {
  if (!std::isfinite(value)) return add_text(out, name_of_nonfinite(value));
  const size_t start = out.size();
  add_number(out, value);
  if (out.find_first_of(".e", start) == out.npos) out += ".0";
}

}  // namespace

std::string_view Feed::next() {
  out_.clear();
  while (out_.empty() && pass_.advance()) {
  }
  return out_;
}

void Feed::on_chunk() {
  if (identity_.empty()) samples_ = samples::origin_of(pass_.reader());
  journal::State state = pass_.reader().state();
  if (samples_) {  // a reader that knows nothing of samples must take them for no rank
    state.rank = samples_->rank;
    state.flags |= kChild;
  }
  state_changes_.on_chunk(state);
  identity_ = ", \"rank\": ";
  add_number(identity_, state.rank);
  identity_ += ", \"process\": ";
  add_text(identity_, pass_.reader().process());
  identity_ += ", \"event\": ";
}

// Inlined into each of its callers, it takes minutes to compile.
[[gnu::noinline]] void Feed::on_event(const Event& event, const spans::Span* span) {
  out_ += "{\"time_ns\": ";
  add_number(out_, event.time_ns);
  out_ += identity_;
  add_text(out_, pass_.names()[event.name], kKindSuffixes[static_cast<size_t>(event.kind)]);

  out_ += ", \"step\": ";
  const int64_t step = spans::step_of(event, span);
  step == kNoStep ? void(out_ += "null") : add_number(out_, step);

  out_ += ", \"span_id\": ";
  if (span != nullptr && event.kind != Kind::kInstant) {
    out_ += '"';
    for (int shift = 60; shift >= 0; shift -= 4) out_ += kHex[span->id >> shift & 15];
    out_ += '"';
  } else {
    out_ += "null";
  }
  add_attributes(event.attributes);

  if (samples_) out_ += ", \"sample\": true";
  if (const auto thread = static_cast<uint32_t>(event.track)) {
    add_number(out_ += ", \"thread\": ", thread);
  }
  if (const uint64_t task = event.track >> 32) add_number(out_ += ", \"task\": ", task);
  if (event.status != Status::kOk) {
    add_text(out_ += ", \"status\": ", kStatusNames[static_cast<size_t>(event.status)]);
  }
  if (event.sequence != expected_.value_or(0)) {
    add_number(out_ += ", \"missing_before\": ", event.sequence - expected_.value_or(0));
  }
  if (!std::exchange(expected_, event.sequence + 1)) add_process();
  if (const journal::State* state = state_changes_.take()) add_state(*state);
  out_ += "}\n";
}

void Feed::add_process() {
  const About& about = samples_ ? samples_->about : pass_.reader().about();
  if (about.contains("host.name")) add_text(out_ += ", \"host\": ", about.at("host.name"));
  out_ += ", \"resource\": {";
  const char* separator = "";
  for (const auto& [key, text] : about) {
    if (key.starts_with('.')) continue;
    add_text(out_ += std::exchange(separator, ", "), key);
    add_text(out_ += ": ", text);
  }
  out_ += '}';
}

void Feed::add_state(const journal::State& state) {
  out_ += state.flags & kChild ? ", \"state\": {\"child\": true" : ", \"state\": {\"child\": false";
  out_ += state.flags & kStepsGiven ? ", \"steps_given\": true" : ", \"steps_given\": false";
  for (size_t i = 0; i < kLossCount; ++i) {
    if (state.losses[i] == 0) continue;
    add_text(out_ += ", ", kLossNames[i]);
    add_number(out_ += ": ", state.losses[i]);
  }
  out_ += '}';
}

void Feed::add_attributes(std::string_view attributes) {
  out_ += ", \"attributes\": {";
  const char* separator = "";
  for_each_attribute(attributes, [&](const Attribute& attribute) {
    add_text(out_ += std::exchange(separator, ", "), pass_.names()[attribute.key]);
    out_ += ": ";
    switch (attribute.type) {
      case Type::kFalse:
        return void(out_ += "false");
      case Type::kTrue:
        return void(out_ += "true");
      case Type::kInteger:
        return add_number(out_, attribute.integer);
      case Type::kFloat:
        return add_float(out_, attribute.real);
      case Type::kText:
        return add_text(out_, attribute.text);
    }
  });
  out_ += '}';
}

}  // namespace stepring::lines
