// All of the test framework, so that the tests need nothing but a compiler.
#pragma once

#include <source_location>
#include <sstream>
#include <string>
#include <utility>

#define TEST(name)                                                                     \
  void name();                                                                         \
  [[maybe_unused]] const bool name##_added = ::stepring::tests::add_case(#name, name); \
  void name()

// A failed check ends its test. In a thread of the test's own, it ends the program.
#define CHECK(...) ((__VA_ARGS__) ? void() : ::stepring::tests::fail(#__VA_ARGS__))
#define CHECK_EQ(actual, ...) ::stepring::tests::check_equal(actual, __VA_ARGS__, #actual)

namespace stepring::tests {

using Where = std::source_location;

bool add_case(const char* name, void (*body)(), Where where = Where::current());
[[noreturn]] void fail(const std::string& what, Where where = Where::current());

// Says which round of a loop this is, should a check fail.
void note(std::string text);

template <typename Actual, typename Expected>
void check_equal(const Actual& actual, const Expected& expected, const char* text,
                 Where where = Where::current()) {
  if constexpr (std::is_integral_v<Actual>) {
    if (std::cmp_equal(actual, expected)) return;
  } else {
    if (actual == expected) return;
  }
  std::ostringstream out;
  out << text << " is " << actual << ", not " << expected;
  fail(out.str(), where);
}

template <typename Error, typename Call>
bool throws(Call&& call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace stepring::tests
