#include "base/crc32c.h"

#include <array>

#include "base/bytes.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

namespace stepring {
namespace {

constexpr auto kTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
    table[byte] = crc;
  }
  return table;
}();

uint32_t extend(uint32_t crc, std::string_view bytes) {
  for (const char c : bytes) crc = (crc >> 8) ^ kTable[(crc ^ static_cast<uint8_t>(c)) & 0xff];
  return crc;
}

#if defined(__x86_64__)
[[gnu::target("sse4.2")]] uint32_t crc32c_sse(std::string_view bytes) {
  uint64_t crc = 0xffffffff;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    crc = _mm_crc32_u64(crc, load<uint64_t>(bytes.data()));
  }
  auto tail = static_cast<uint32_t>(crc);
  if (bytes.size() >= 4) {
    tail = _mm_crc32_u32(tail, load<uint32_t>(bytes.data()));
    bytes.remove_prefix(4);
  }
  for (const char c : bytes) tail = _mm_crc32_u8(tail, static_cast<uint8_t>(c));
  return ~tail;
}
#elif defined(__aarch64__)
[[gnu::target("+crc")]] uint32_t crc32c_arm(std::string_view bytes) {
  uint32_t crc = 0xffffffff;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    crc = __crc32cd(crc, load<uint64_t>(bytes.data()));
  }
  for (const char c : bytes) crc = __crc32cb(crc, static_cast<uint8_t>(c));
  return ~crc;
}
#endif

}  // namespace

uint32_t crc32c_portable(std::string_view bytes) { return ~extend(0xffffffff, bytes); }

uint32_t crc32c(std::string_view bytes) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) return crc32c_sse(bytes);
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0) return crc32c_arm(bytes);
#endif
  return crc32c_portable(bytes);
}

}  // namespace stepring
