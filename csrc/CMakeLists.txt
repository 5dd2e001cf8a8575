find_package(Threads REQUIRED)

set(sources
  base/crc32c.cpp base/posix.cpp
  stacks/memory.cpp stacks/walk.cpp stacks/workers.cpp
  ring/clock.cpp ring/helper.cpp ring/hub.cpp ring/keeper.cpp ring/producer.cpp ring/reader.cpp
  ring/session.cpp ring/stack_watch.cpp ring/writer.cpp
  journal/appender.cpp journal/chunk.cpp journal/reader.cpp journal/segment.cpp journal/writer.cpp
  flusher/drain.cpp flusher/flusher.cpp flusher/sweep.cpp flusher/unsaved.cpp
  spans/folder.cpp spans/pairer.cpp spans/summary.cpp spans/timeline.cpp spans/totals.cpp
  spans/totals_v1.cpp
  steps/replay.cpp steps/step_timer.cpp
  samples/fold.cpp samples/stream.cpp
  lines/feed.cpp
  files/event_import.cpp files/fields.cpp files/perfetto.cpp files/slice_reader.cpp files/sorter.cpp
  files/trace_export.cpp files/trace_import.cpp
  otlp/feed.cpp otlp/hyperpod.cpp otlp/items.cpp
  receive/request.cpp receive/schema.cpp receive/stream.cpp receive/values.cpp
)
if(STEPRING_ONLY_THREADED)
  list(FILTER sources EXCLUDE REGEX "^(files|lines|otlp|receive|samples)/")
  list(APPEND sources files/sorter.cpp)
endif()

if(STEPRING_CORE)  # it knows nothing of Python, so one build serves every version
  add_library(stepring STATIC IMPORTED GLOBAL)
  set_target_properties(stepring PROPERTIES IMPORTED_LOCATION ${STEPRING_CORE})
else()
  add_library(stepring STATIC ${sources})
  # As two files, one for each core of a small machine, so that a header is parsed twice at most.
  set(writing ${sources})
  list(FILTER writing INCLUDE REGEX "^(base|stacks|ring|journal|flusher)/")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP reading)
  set_source_files_properties(${writing} PROPERTIES UNITY_GROUP writing)
  set_target_properties(stepring PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_include_directories(stepring PRIVATE .)
  target_compile_options(stepring PRIVATE ${STEPRING_WARNINGS} -ffunction-sections)
  target_link_libraries(stepring PRIVATE Threads::Threads)
endif()
target_include_directories(stepring INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(stepring INTERFACE Threads::Threads)
target_link_options(stepring INTERFACE LINKER:--gc-sections)
