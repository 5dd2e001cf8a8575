#include "otlp/items.h"

#include <charconv>

namespace stepring::otlp {

char* detail::put_state(char* out, const journal::State& state) {
  const std::string prefix = "stepring.state.";
  if ((state.flags & kStepsGiven) != 0) {
    Attribute yes;
    yes.type = Type::kTrue;
    out = put_attribute(out, kLogAttributes, prefix + "steps_given", yes);
  }
  for (size_t i = 0; i < kLossCount; ++i) {
    if (state.losses[i] == 0) continue;
    out = put_integer_pair(out, kLogAttributes, prefix + std::string(kLossNames[i]),
                           static_cast<int64_t>(state.losses[i]));
  }
  return out;
}

std::string encode_resource(const journal::Reader& reader) {
  About about = reader.about();
  about.emplace("service.instance.id", reader.process());
  about.erase("stepring.rank");
  about.erase("stepring.child");

  std::string fields(kMaxAboutBytes + 16 * about.size() + 256, '\0');
  char* out = fields.data();
  for (const auto& [key, text] : about) {
    if (key.starts_with('.')) continue;
    int64_t pid = 0;
    if (key == "process.pid") std::from_chars(text.data(), text.data() + text.size(), pid);
    out = pid > 0 ? put_integer_pair(out, 1, key, pid) : put_text_pair(out, 1, key, text);
  }
  out = put_integer_pair(out, 1, "stepring.rank", reader.state().rank);
  if ((reader.state().flags & kChild) != 0) {
    Attribute yes;
    yes.type = Type::kTrue;
    out = put_attribute(out, 1, "stepring.child", yes);
  }
  return {fields.data(), out};
}

}  // namespace stepring::otlp
