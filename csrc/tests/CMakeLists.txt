# Each <suite>_test.cpp is one ctest test. `stepring_tests WORD` runs the cases with WORD in
# "<file>: <name>".
file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)

add_executable(stepring_tests check.cpp write_faults.cpp ${suites})
target_compile_options(stepring_tests PRIVATE ${STEPRING_WARNINGS})
target_link_libraries(stepring_tests PRIVATE stepring)
target_link_options(stepring_tests PRIVATE LINKER:--wrap=pwrite)  # see write_faults.h
target_link_options(stepring_tests PRIVATE LINKER:--wrap=fdatasync)  # see receive_test.cpp

foreach(suite IN LISTS suites)
  get_filename_component(name ${suite} NAME_WE)
  add_test(NAME ${name} COMMAND stepring_tests /${suite})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
