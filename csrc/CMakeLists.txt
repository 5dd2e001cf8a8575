find_package(Threads REQUIRED)

add_library(stepring STATIC
  base/crc32c.cpp base/posix.cpp
  ring/clock.cpp ring/helper.cpp ring/hub.cpp ring/keeper.cpp ring/producer.cpp ring/reader.cpp
  ring/session.cpp ring/writer.cpp
  journal/appender.cpp journal/chunk.cpp journal/reader.cpp journal/segment.cpp journal/writer.cpp
  flusher/drain.cpp flusher/flusher.cpp flusher/sweep.cpp flusher/unsaved.cpp
  spans/folder.cpp spans/replay.cpp spans/step_timer.cpp spans/summary.cpp spans/timeline.cpp spans/totals.cpp
  spans/totals_v1.cpp
  samples/fold.cpp samples/stream.cpp
  lines/feed.cpp
  otlp/feed.cpp otlp/hyperpod.cpp otlp/items.cpp
  receive/request.cpp receive/schema.cpp receive/stream.cpp receive/values.cpp
)
target_include_directories(stepring PUBLIC .)
target_compile_options(stepring PRIVATE ${STEPRING_WARNINGS})
target_link_libraries(stepring PUBLIC Threads::Threads)
