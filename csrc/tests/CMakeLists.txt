# Each <suite>_test.cpp is one ctest test. `stepring_tests WORD` runs the cases with WORD in
# "<file>: <name>".
file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
if(STEPRING_ONLY_THREADED)
  foreach(suite IN LISTS suites)
    # The suite starts a thread, or includes a part that does.
    file(STRINGS ${suite} threaded
      REGEX "std::(j?thread|async)|pthread_|include \"(files/sorter|flusher/|ring/(keeper|producer|session))")
    if(NOT threaded)
      list(REMOVE_ITEM suites ${suite})
    endif()
  endforeach()
endif()

add_executable(stepring_tests
  support/call_faults.cpp support/check.cpp support/write_faults.cpp ${suites})
# The rest are compiled as one file, and share their names. List here a file whose names clash.
set_source_files_properties(support/call_faults.cpp receive_test.cpp support/write_faults.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(stepring_tests PRIVATE ${STEPRING_WARNINGS})
target_link_libraries(stepring_tests PRIVATE stepring)
# See support/call_faults.h and support/write_faults.h.
foreach(call close fallocate fcntl fdatasync fstat ftruncate lstat mmap open opendir pread pwrite
        readdir readlink rename stat statvfs statx symlink truncate unlink write _Znwm
        _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE)
  target_link_options(stepring_tests PRIVATE LINKER:--wrap=${call})
endforeach()

foreach(suite IN LISTS suites)
  get_filename_component(name ${suite} NAME_WE)
  add_test(NAME ${name} COMMAND stepring_tests /${suite})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)  # they share the cores with a build
endforeach()
