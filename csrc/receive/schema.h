// Tells whether bytes are an OTLP request, by the rules of protobuf's own parsers.
#pragma once

#include <string_view>

namespace stepring::receive {

bool is_logs_request(std::string_view bytes_untrusted);
bool is_traces_request(std::string_view bytes_untrusted);

}  // namespace stepring::receive
