// The per-batch calls. src/stepring/_core.pyi documents them.
#include "core.h"

#include "journal/reader.h"

NB_MODULE(_core, module) {
  using namespace stepring::bindings;
  nb::set_leak_warnings(false);  // a daemon thread may hold objects until the very end
  nb::exception<stepring::journal::NewerFormat>(module, "NewerFormatError", PyExc_ValueError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      set_os_error(error);
    }
  });
  bind_appender(module);
  bind_event_lines(module);
  bind_traces(module);
  bind_exports(module);
  bind_steps(module);
  bind_flusher(module);
  bind_readers(module);
  bind_receiver(module);
  bind_samples(module);
  // Last, so that it is asked first. What is no C++ exception is Python ending a daemon thread
  // inside a callback: see WithoutGil.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    while (!thrown) pause();
    std::rethrow_exception(thrown);
  });
}
