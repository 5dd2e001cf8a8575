cmake_minimum_required(VERSION 3.20)
project(stepring LANGUAGES CXX)

option(STEPRING_WERROR "Treat compiler warnings as errors" OFF)
set(STEPRING_FUZZ "" CACHE STRING "Build the fuzz targets: seeded or libfuzzer")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(STEPRING_WARNINGS -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${STEPRING_WERROR}>:-Werror>)

add_subdirectory(csrc)
if(SKBUILD)
  add_subdirectory(bindings)
else()
  enable_testing()
  add_subdirectory(csrc/tests)
  if(STEPRING_FUZZ)
    add_subdirectory(csrc/fuzz)
  endif()
  # Parsing these is half of a test build. The wheel's build goes without, and so still notices a
  # missing #include in the library.
  foreach(target stepring stepring_tests)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <atomic> <chrono> <filesystem> <fstream> <functional> <map> <memory> <mutex>
      <optional> <random> <span> <sstream> <string> <thread> <unordered_map> <vector>)
  endforeach()
endif()
