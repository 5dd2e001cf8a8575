#include "flusher/flusher.h"

#include "core.h"
#include "flusher/sweep.h"

namespace stepring::bindings {
namespace {

using flusher::Flusher;

int64_t to_ns(double seconds) { return static_cast<int64_t>(std::clamp(seconds, 0.0, 1e9) * 1e9); }

std::unique_ptr<Flusher> serve(const nb::str& directory, const std::string& key,
                               std::optional<int> claim) {
  const ring::Place place{path_of(directory), key};
  File file = claim ? File::adopt(*claim) : ring::Hub::claim(place);
  return file ? std::make_unique<Flusher>(place, std::move(file)) : nullptr;
}

}  // namespace

void bind_flusher(nb::module_& module) {
  module.def("sweep", [](const nb::str& directory, double timeout) {
    const std::string path = path_of(directory);
    without_gil([&] { flusher::sweep(path, "", to_ns(timeout)); });
  });
  nb::class_<Flusher::Pulse>(module, "Pulse", nb::is_final())
      .def_ro("beat_age_ns", &Flusher::Pulse::beat_age_ns)
      .def_ro("lag_ns", &Flusher::Pulse::lag_ns)
      .def_ro("stack_settled_at", &Flusher::Pulse::stack_settled_at)
      .def_ro("abort_recorded", &Flusher::Pulse::abort_recorded);
  nb::class_<Flusher>(module, "Flusher", nb::is_final())
      .def_static("serve", serve, nb::arg("directory"), nb::arg("key"), nb::arg("claim").none())
      .def("wait",
           [](Flusher& self, double timeout) {
             Flusher::Changes changes = without_gil([&] { return self.wait(to_ns(timeout)); });
             return std::pair(std::move(changes.streams), changes.urgent);
           })
      .def("report_export", &Flusher::report_export)
      .def("pulse", &Flusher::pulse)
      .def("record_abort", &Flusher::record_abort)
      .def("idle", &Flusher::idle)
      .def("retire", [](Flusher& self) { return without_gil([&] { return self.retire(); }); })
      .def("stop", [](Flusher& self, double timeout) {
        return without_gil([&] { return self.stop(to_ns(timeout)); });
      });
}

}  // namespace stepring::bindings
