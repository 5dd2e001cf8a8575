#pragma once

#include <optional>
#include <string>

namespace stepring::spans {

// Totals of version 1, as the message of journal/totals_format.h. Nothing if they are malformed.
std::optional<std::string> upgrade_totals(std::string_view version_1_untrusted);

}  // namespace stepring::spans
