find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  message(FATAL_ERROR "stepring does not support free-threaded Python: a recorder's calls rely on "
                      "the GIL to exclude each other. Use the usual build of the same version.")
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE cython_parts CONFIGURE_DEPENDS *.pxd *.pxi)
add_custom_command(
  OUTPUT writer.cpp
  COMMAND Python::Interpreter -m cython --cplus --module-name stepring.recording._writer
          ${CMAKE_CURRENT_SOURCE_DIR}/writer.pyx -o writer.cpp
  DEPENDS writer.pyx ${cython_parts}
  VERBATIM)
Python_add_library(_writer MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/writer.cpp interpreter.cpp)
# As a step of _writer's own, Cython would wait for the library, and leave a core idle afterwards.
add_custom_target(writer_source DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/writer.cpp)
add_dependencies(_writer writer_source)
target_include_directories(_writer PRIVATE .)
target_link_libraries(_writer PRIVATE stepring)
install(TARGETS _writer DESTINATION stepring/recording)

# With a domain of its own, it shares no tables with JAX and others that use nanobind.
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN stepring
                    appender.cpp core.cpp flusher.cpp readers.cpp receiver.cpp samples.cpp steps.cpp
                    files/event_lines.cpp files/exports.cpp files/traces.cpp)
target_compile_options(_core PRIVATE ${STEPRING_WARNINGS})
target_link_libraries(_core PRIVATE stepring)
get_target_property(linked _core LINK_LIBRARIES)
list(FILTER linked INCLUDE REGEX "^nanobind")
target_compile_options(${linked} PRIVATE -O1)
set_target_properties(_core ${linked} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _core DESTINATION stepring)
