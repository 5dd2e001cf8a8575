#include "base/crc32c.h"

#include <numeric>
#include <random>

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

TEST(both_forms_give_the_published_values) {
  std::string rising(32, '\0');
  std::iota(rising.begin(), rising.end(), '\0');
  for (const auto crc : {crc32c, crc32c_portable}) {
    CHECK_EQ(crc(""), 0);
    CHECK_EQ(crc("123456789"), 0xe3069283);
    // The examples of RFC 3720.
    CHECK_EQ(crc(std::string(32, '\0')), 0x8a9136aa);
    CHECK_EQ(crc(std::string(32, '\xff')), 0x62a8ab43);
    CHECK_EQ(crc(rising), 0x46dd794e);
    CHECK_EQ(crc(std::string(rising.rbegin(), rising.rend())), 0x113fdb5c);
  }
}

TEST(both_forms_agree_at_every_length_and_alignment) {
  std::mt19937 random(1);
  std::string bytes(100, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (size_t start = 0; start < 8; ++start) {
    for (size_t size = 0; start + size <= bytes.size(); ++size) {
      const std::string_view part(bytes.data() + start, size);
      CHECK_EQ(crc32c(part), crc32c_portable(part));
    }
  }
}

}  // namespace
}  // namespace stepring::tests
