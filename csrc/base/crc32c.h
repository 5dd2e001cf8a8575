#pragma once

#include <cstdint>
#include <string_view>

namespace stepring {

// CRC-32C (Castagnoli), on the processor's own instruction where there is one.
uint32_t crc32c(std::string_view bytes);

// The same result from a table.
uint32_t crc32c_portable(std::string_view bytes);

}  // namespace stepring
