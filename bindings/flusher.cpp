#include "flusher/flusher.h"

#include "core.h"
#include "flusher/sweep.h"

namespace stepring::bindings {
namespace {

using flusher::Flusher;

int64_t to_ns(double seconds) { return static_cast<int64_t>(std::clamp(seconds, 0.0, 1e9) * 1e9); }

std::unique_ptr<Flusher> serve(const py::str& directory, const std::string& key,
                               std::optional<int> claim) {
  const ring::Place place{path_of(directory), key};
  File file = claim ? File::adopt(*claim) : ring::Hub::claim(place);
  return file ? std::make_unique<Flusher>(place, std::move(file)) : nullptr;
}

}  // namespace

void bind_flusher(py::module_& module) {
  module.def("sweep", [](const py::str& directory, double timeout) {
    const std::string path = path_of(directory);
    without_gil([&] { flusher::sweep(path, "", to_ns(timeout)); });
  });
  py::class_<Flusher::Pulse>(module, "Pulse", py::module_local(), py::is_final())
      .def_readonly("beat_age_ns", &Flusher::Pulse::beat_age_ns)
      .def_readonly("lag_ns", &Flusher::Pulse::lag_ns)
      .def_readonly("stack_settled_at", &Flusher::Pulse::stack_settled_at)
      .def_readonly("abort_recorded", &Flusher::Pulse::abort_recorded);
  py::class_<Flusher>(module, "Flusher", py::module_local(), py::is_final())
      .def_static("serve", serve, py::arg("directory"), py::arg("key"), py::arg("claim"))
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
