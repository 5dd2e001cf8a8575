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

TEST(a_copy_keeps_its_values_while_the_original_goes_on) {
  const auto value = [](uint64_t i) { return (i % 100 == 70 ? uint64_t{1} << 40 : 0) + i; };
  Durations original;
  std::vector<Durations> copies;
  for (uint64_t i = 0; i < Durations::kExact + 10; ++i) {
    original.add(value(i) - 1 + (i == 0));
    if (i < Durations::kExact) copies.push_back(original);
    CHECK(original.lengthen(value(i) - 1 + (i == 0), 1));
  }
  std::vector<uint64_t> values;
  for (uint64_t i = 0; i < copies.size(); values.push_back(value(i) + (i == 0)), ++i) {
    if (i % 61 > 2 && i % 64 > 1) continue;
    std::vector<uint64_t> held = values;
    held.push_back(value(i) - 1 + (i == 0));
    std::ranges::sort(held);
    const auto [least, middle, most] = copies[i].quantiles<3>({0, 0.5, 1});
    CHECK_EQ(least, held.front());
    CHECK_EQ(middle, held[i / 2]);
    CHECK_EQ(most, held.back());
    CHECK_EQ(copies[i].count_up_to(UINT32_MAX),
             static_cast<uint64_t>(std::ranges::upper_bound(held, UINT32_MAX) - held.begin()));
  }
}

TEST(buckets_of_different_ranges_merge_and_are_stored) {
  Durations slow, quick;
  for (int i = 0; i < 3000; ++i) slow.add(1'000'000'000), quick.add(1000);
  slow.add(1'000'000'000);
  slow.merge(quick);
  Archive stored;
  slow.transfer(stored);
  Archive loading(stored.bytes());
  quick.transfer(loading);
  CHECK(loading.ok());
  for (const Durations& each : {slow, quick}) {
    CHECK_EQ(each.count_up_to(900), 0);
    CHECK_EQ(each.count_up_to(1'000'000), 3000);
    CHECK_EQ(each.count_up_to(UINT64_MAX), 6001);
    CHECK(each.quantile(0.25) <= 1008 && each.quantile(0.5) >= 992'000'000);
  }
}

}  // namespace
}  // namespace stepring::tests
