#include "spans/durations.h"

#include <random>

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

using spans::Durations;

TEST(quantiles_of_few_values_are_exact_by_nearest_rank) {
  Durations durations;
  for (uint64_t value = 100; value > 0; --value) durations.add(value * 1001);
  CHECK_EQ(durations.quantile(0), 1001);
  CHECK_EQ(durations.quantile(0.5), 50 * 1001);
  CHECK_EQ(durations.quantile(0.99), 99 * 1001);
  CHECK_EQ(durations.quantile(1), 100 * 1001);
  CHECK_EQ(durations.total(), 5050 * 1001);
  CHECK_EQ(durations.most(), 100 * 1001);
}

TEST(quantiles_of_many_values_are_within_the_stated_error_at_every_scale) {
  for (const size_t count : {Durations::kExact, Durations::kExact + 1, size_t{50'000}}) {
    std::mt19937_64 random(count);
    Durations durations;
    std::vector<uint64_t> values(count);
    for (uint64_t& value : values) {
      value = random();
      value >>= random() % 64;
      durations.add(value);
    }
    std::ranges::sort(values);
    CHECK_EQ(durations.count(), count);
    for (size_t part = 1; part <= 128; ++part) {
      const uint64_t truth = values[(part * count + 127) / 128 - 1];
      const uint64_t given = durations.quantile(static_cast<double>(part) / 128);
      const uint64_t allowed = count <= Durations::kExact ? 0 : truth / 125;
      CHECK(std::max(given, truth) - std::min(given, truth) <= allowed);
    }
  }
}

TEST(many_equal_values_give_that_very_value) {
  for (const uint64_t value : {0ul, 127ul, 128ul, 1'000'003ul, UINT64_MAX}) {
    Durations durations;
    for (int i = 0; i < 3000; ++i) durations.add(value);
    CHECK_EQ(durations.quantile(0.5), value);
  }
}

}  // namespace
}  // namespace stepring::tests
