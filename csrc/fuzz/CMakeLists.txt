# Each target is built either for libFuzzer (`make fuzz`), or as a short test that any compiler can
# build (`make test`).
if(STEPRING_FUZZ STREQUAL "libfuzzer")
  add_library(fuzz_driver OBJECT libfuzzer.cpp)
  target_link_options(fuzz_driver INTERFACE -fsanitize=fuzzer)
else()
  add_library(fuzz_driver OBJECT mutator.cpp)
endif()
target_include_directories(fuzz_driver PRIVATE ..)
target_compile_options(fuzz_driver PUBLIC ${STEPRING_WARNINGS})

foreach(name ring journal receive)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_driver stepring)
  if(STEPRING_FUZZ STREQUAL "seeded")
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} 2000)
    set_tests_properties(fuzz_${name} PROPERTIES TIMEOUT 300)
  endif()
endforeach()
