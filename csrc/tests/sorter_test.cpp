#include "files/sorter.h"

#include <map>
#include <random>

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

using files::Sorter;

TEST(records_come_back_whole_and_in_order_however_little_memory_there_is) {
  for (const size_t memory : {size_t{3000}, size_t{100'000}, Sorter::kMemory}) {
    note("memory " + std::to_string(memory));
    std::mt19937 random;
    std::map<Sorter::Key, std::string> expected;
    std::vector<int64_t> times;
    Sorter sorter([] {}, memory);
    for (int64_t number = 0; number < 2000; ++number) {
      const auto time_ns = static_cast<int64_t>(random() % 500) - 100;
      const Sorter::Key key{static_cast<uint32_t>(random() % 3), time_ns, 0, -number};
      std::string record(number % 100 == 0 ? random() % 5000 : random() % 20, 0);
      for (char& each : record) each = static_cast<char>(random());
      sorter.add(key, record);
      expected[key] = record;
      times.push_back(time_ns);
    }
    std::sort(times.begin(), times.end());
    CHECK_EQ(sorter.median_ns(), times[1000]);
    Sorter::Cursor each(sorter);
    for (const auto& [key, record] : expected) {
      CHECK(each.is_at(key.source) && each.key() == key && each.record() == record);
      each.next();
    }
    CHECK(each.done());
  }
}

TEST(a_tick_that_throws_ends_a_long_reading) {
  Sorter sorter([] { throw std::logic_error("interrupted"); });
  for (int64_t number = 0; number < 40'000; ++number) sorter.add({0, number, 0, 0}, {});
  CHECK(throws<std::logic_error>([&] { sorter.median_ns(); }));
}

TEST(a_double_is_found_among_records_of_the_same_times_and_only_there) {
  files::Doubles doubles;
  for (const char* record : {"a", "b", "c"}) CHECK(!doubles.is_repeat(1, 2, record));
  for (const char* record : {"c", "a"}) CHECK(doubles.is_repeat(1, 2, record));
  for (const char* record : {"a", "b"}) CHECK(!doubles.is_repeat(1, 3, record));
}

}  // namespace
}  // namespace stepring::tests
