#include "base/turns.h"

#include <set>
#include <stdexcept>

#include "spans/phases.h"
#include "steps/operations.h"
#include "tests/support/check.h"

namespace stepring::tests {
namespace {

TEST(threads_number_new_names_as_one_thread_does) {
  constexpr size_t kPlaces = 300;
  std::set<std::thread::id> seen;
  std::mutex mutex;
  const auto numbers = [&](size_t threads) {
    Turns turns;
    spans::Phases phases(turns);
    spans::Vocabulary vocabulary({}, turns);
    std::vector<std::vector<int>> given(kPlaces);
    for (size_t round = 1; round <= 3; ++round) {
      vocabulary.settle();
      turns.run(kPlaces, threads, [&](size_t place) {
        if (place % 50 == 0) sleep_ns(kMillisecond);  // so that higher places overtake it
        const std::string name = std::to_string(place * place % (7 * round + 4));
        given[place].push_back(vocabulary.number(name));
        given[place].push_back(phases.of(name, static_cast<spans::Phase>(place % 6)));
        given[place].push_back(phases.columns()[spans::kFirstOwnPhase].after);
        const std::lock_guard guard(mutex);
        seen.insert(std::this_thread::get_id());
      });
    }
    return given;
  };
  CHECK(numbers(4) == numbers(1));
  CHECK(seen.size() > 1);
}

TEST(the_failure_of_the_lowest_place_is_thrown_and_leaves_nobody_waiting) {
  Turns turns;
  std::string caught;
  try {
    turns.run(200, 4, [&](size_t place) {
      if (place == 20) sleep_ns(10 * kMillisecond);
      if (place == 20 || place == 30) throw std::runtime_error(std::to_string(place));
      if (place > 30) turns.await();
    });
  } catch (const std::runtime_error& error) {
    caught = error.what();
  }
  CHECK(caught == "20");
}

}  // namespace
}  // namespace stepring::tests
