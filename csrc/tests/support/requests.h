// Makes OTLP requests for the receiver's tests and its fuzz target.
#pragma once

#include "otlp/wire.h"

namespace stepring::tests {

inline std::string sized(int field, std::string_view bytes) {
  std::string out(1, otlp::sized_field(field));
  append_sized(out, bytes);
  return out;
}

inline std::string text_pair(int field, std::string_view key, std::string_view text) {
  return sized(field, sized(1, key) + sized(2, sized(1, text)));
}

inline std::string integer_pair(int field, std::string_view key, uint64_t number) {
  std::string value(1, otlp::varint_field(3));
  append_varint(value, number);
  return sized(field, sized(1, key) + sized(2, value));
}

// `more` is further fields. Attributes are number 6.
inline std::string log_record(std::string_view name, uint64_t sequence, std::string more = {}) {
  char time[9];
  put_fixed(put_fixed(time, otlp::fixed64_field(1)), 1000 + sequence);
  return sized(2, std::string(time, sizeof time) + sized(5, sized(1, name)) +
                      integer_pair(6, "stepring.sequence", sequence) + more);
}

inline std::string logs_request(std::string_view records, std::string_view process = "0a") {
  const std::string resource = text_pair(1, "stepring.run", "job") +
                               text_pair(1, "service.instance.id", process) +
                               integer_pair(1, "stepring.rank", 3);
  return sized(1, sized(1, resource) + sized(2, records));
}

}  // namespace stepring::tests
