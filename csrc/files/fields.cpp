#include "files/fields.h"

#include <charconv>
#include <cmath>

#include "journal/appender.h"

namespace stepring::files {
namespace {

bool add_to(AttributeBuilder& builder, NameId key, const Value& value) {
  switch (value.type) {
    case Value::kFalse:
    case Value::kTrue:
      return builder.add_bool(key, value.type == Value::kTrue);
    case Value::kInteger:
      return builder.add_integer(key, value.integer);
    case Value::kFloat:
      return builder.add_float(key, value.real);
    case Value::kText:
    case Value::kDigits:
      return builder.add_text(key, value.text);
    default:
      return false;
  }
}

std::string_view python_float(double value, Value::Spare& spare) {
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  char* end = std::to_chars(spare.begin(), spare.end(), value, format).ptr;
  if (fixed && std::find(spare.begin(), end, '.') == end) end = put_bytes(end, ".0");
  return {spare.begin(), end};
}

}  // namespace

std::string_view Value::as_text(Spare& spare) const {
  switch (type) {
    case kNull:
      return "None";
    case kFalse:
      return "False";
    case kTrue:
      return "True";
    case kInteger:
      return {spare.begin(), std::to_chars(spare.begin(), spare.end(), integer).ptr};
    case kFloat:
      return python_float(real, spare);
    default:
      return text;
  }
}

void Fields::set(std::string_view key, const Value& value) {
  for (Field& field : fields_) {
    if (field.key == key) return void(field.value = value);
  }
  add(key, value);
}

std::optional<Value> Fields::take(std::string_view key) {
  for (auto field = fields_.begin(); field != fields_.end(); ++field) {
    if (field->key != key) continue;
    const Value value = field->value;
    fields_.erase(field);
    return value;
  }
  return std::nullopt;
}

size_t Fields::most_bytes() const {
  size_t size = kMaxVarint;
  for (const auto& [key, value] : fields_)
    size += 1 + 2 * kMaxVarint + key.size() + value.text.size();
  return size;
}

char* Fields::pack(char* out) const {
  out = put_varint(out, fields_.size());
  for (const auto& [key, value] : fields_) {
    out = put_fixed(put_short(out, key), value.type);
    if (value.type == Value::kInteger) out = put_varint(out, zigzag(value.integer));
    if (value.type == Value::kFloat) out = put_fixed(out, value.real);
    if (value.type >= Value::kText) out = put_short(out, value.text);
  }
  return out;
}

void Fields::unpack(ByteReader& in) {
  fields_.clear();
  for (uint64_t left = in.varint(); left > 0 && in.ok(); --left) {
    auto& [key, value] = fields_.emplace_back();
    key = in.sized();
    value.type = in.fixed<Value::Type>();
    if (value.type == Value::kInteger) value.integer = unzigzag(in.varint());
    if (value.type == Value::kFloat) value.real = in.fixed<double>();
    if (value.type >= Value::kText) value.text = in.sized();
  }
}

void append_event(journal::Appender& appender, std::string_view name, const Event& event,
                  const Fields& attributes) {
  AttributeBuilder builder;
  for (const auto& [text, value] : attributes) {
    const std::optional<NameId> key = appender.key(text);
    if (!key || !add_to(builder, *key, value)) ++appender.state().losses[kBadAttributes];
  }
  appender.add(name, event, builder);
}

}  // namespace stepring::files
