// What each fuzz target defines. libfuzzer.cpp or mutator.cpp turns one into a program.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

// Aborts, since that is what makes a fuzzer keep the input.
#define REQUIRE(...) \
  ((__VA_ARGS__) ? void() : ::stepring::fuzz::fail(__FILE__, __LINE__, #__VA_ARGS__))

namespace stepring::fuzz {

std::vector<std::string> seeds();
void run(std::string_view input);

[[noreturn]] inline void fail(const char* file, int line, const char* text) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  std::abort();
}

}  // namespace stepring::fuzz
