#include "tests/support/check.h"

#include <cstdio>
#include <vector>

namespace stepring::tests {
namespace {

struct Case {
  std::string name;
  void (*body)();
};

// Not a std::exception, so that the code under test cannot swallow it.
struct Failure {};

std::vector<Case>& cases() {
  static std::vector<Case> all;
  return all;
}

thread_local std::string latest_note;

bool passes(const Case& test) {
  latest_note.clear();
  try {
    test.body();
    return true;
  } catch (const Failure&) {
  } catch (const std::exception& error) {
    std::printf("unexpected exception: %s %s\n", error.what(), latest_note.c_str());
  }
  return false;
}

}  // namespace

bool add_case(const char* name, void (*body)(), Where where) {
  const std::string file = where.file_name();
  cases().push_back({file.substr(file.rfind('/')) + ": " + name, body});
  return true;
}

void fail(const std::string& what, Where where) {
  std::printf("%s:%u: %s %s\n", where.file_name(), where.line(), what.c_str(), latest_note.c_str());
  throw Failure();
}

void note(std::string text) { latest_note = "(" + std::move(text) + ")"; }

}  // namespace stepring::tests

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a sanitizer's abort flushes nothing
  int ran = 0;
  int failed = 0;
  for (const auto& test : stepring::tests::cases()) {
    if (count > 1 && test.name.find(arguments[1]) == std::string::npos) continue;
    const bool passed = stepring::tests::passes(test);
    std::printf("%s %s\n", passed ? "ok    " : "FAILED", test.name.c_str() + 1);
    ++ran;
    failed += !passed;
  }
  std::printf("%d of %d passed\n", ran - failed, ran);
  return ran == 0 || failed > 0;
}
