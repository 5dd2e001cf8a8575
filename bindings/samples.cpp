#include "core.h"
#include "samples/fold.h"

namespace stepring::bindings {
namespace {

py::list fold_samples(const std::vector<std::pair<samples::Stream*, int64_t>>& streams,
                      const std::vector<int64_t>& edges, const std::vector<std::string>& only) {
  std::vector<samples::Placed> placed;
  for (const auto& [stream, shift_ns] : streams) placed.push_back({stream, shift_ns});
  auto devices =
      without_gil([&] { return samples::fold(placed, edges, {only.begin(), only.end()}); });
  py::list result;
  for (samples::Device& device : devices) {
    py::dict tallies;
    for (const auto& [name, series] : std::exchange(device.series, {})) {
      tallies[py::str(name)] = py::bytes(reinterpret_cast<const char*>(series.tallies.data()),
                                         series.tallies.size() * sizeof(samples::Tally));
    }
    result.append(py::make_tuple(device.kind, device.labels, device.hosts, tallies));
  }
  return result;
}

py::object identify(samples::Walk& walk) {
  without_gil([&] { walk.update([](auto&&...) {}); });
  if (!walk.state()) return py::none();
  return py::make_tuple(walk.state()->rank, (walk.state()->flags & kChild) != 0, walk.about());
}

}  // namespace

void bind_samples(py::module_& module) {
  using samples::Stream;
  using samples::Walk;
  module.def("fold_samples", fold_samples);
  py::class_<Stream>(module, "SampleStream", py::module_local(), py::is_final())
      .def(py::init([](const py::str& samples_path, const std::string& stream) {
        return std::make_unique<Stream>(path_of(samples_path), stream);
      }))
      .def("update", [](Stream& self) { without_gil([&] { self.update(); }); })
      .def("about", &Stream::about)
      .def("metrics", [](const Stream& self) {
        py::dict result;
        for (const auto& [name, metric] : self.metrics()) {
          result[py::str(name)] = py::make_tuple(metric.unit, metric.kind);
        }
        return result;
      });
  py::class_<Walk>(module, "Walk", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream) {
        return std::make_unique<Walk>(path_of(run_path), stream);
      }))
      .def("identify", identify);
}

}  // namespace stepring::bindings
