cmake_minimum_required(VERSION 3.20)
# -O3 takes nearly twice as long to compile, and the hot paths force their own inlining.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
project(stepring LANGUAGES CXX)

option(STEPRING_WERROR "Treat compiler warnings as errors" OFF)
set(STEPRING_FUZZ "" CACHE STRING "Build the fuzz targets: seeded or libfuzzer")
set(STEPRING_CORE "" CACHE FILEPATH "Link this libstepring.a, from a build of the same sources")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(STEPRING_WARNINGS -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${STEPRING_WERROR}>:-Werror>)

# ThreadSanitizer can find nothing in code that runs on one thread, so that is left out.
string(REGEX MATCH "-fsanitize=thread" STEPRING_ONLY_THREADED "${CMAKE_CXX_FLAGS}")

# The hot paths force inlining, and a sanitizer would instrument each copy, which takes minutes.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  add_compile_definitions(always_inline=unused)
endif()

add_subdirectory(csrc)
if(SKBUILD)
  add_subdirectory(bindings)
else()
  enable_testing()
  add_subdirectory(csrc/tests)
  if(STEPRING_FUZZ)
    add_subdirectory(csrc/fuzz)
  endif()
  # As one file each, so that a header is parsed and a template instantiated once.
  set_target_properties(stepring stepring_tests PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE BATCH UNITY_BUILD_BATCH_SIZE 0)
endif()
