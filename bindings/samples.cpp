#include "core.h"
#include "samples/fold.h"

namespace stepring::bindings {
namespace {

nb::list fold_samples(const std::vector<std::pair<samples::Stream*, int64_t>>& streams,
                      const std::vector<int64_t>& edges, const std::vector<std::string>& only) {
  std::vector<samples::Placed> placed;
  for (const auto& [stream, shift_ns] : streams) placed.push_back({stream, shift_ns});
  auto devices =
      without_gil([&] { return samples::fold(placed, edges, {only.begin(), only.end()}); });
  const WithoutCollections paused;
  nb::list result;
  for (samples::Device& device : devices) {
    nb::dict tallies;
    for (const auto& [name, series] : std::exchange(device.series, {})) {
      tallies[to_str(name)] = to_bytes(series.tallies);
    }
    result.append(nb::make_tuple(device.kind, device.labels, device.hosts, tallies));
  }
  return result;
}

nb::object identify(samples::Walk& walk) {
  without_gil([&] { walk.update([](auto&&...) {}); });
  if (!walk.state()) return nb::none();
  return nb::make_tuple(walk.state()->rank, (walk.state()->flags & kChild) != 0, walk.about());
}

}  // namespace

void bind_samples(nb::module_& module) {
  using samples::Stream;
  using samples::Walk;
  module.def("fold_samples", fold_samples);
  nb::class_<Stream>(module, "SampleStream", nb::is_final())
      .def(nb::new_([](const nb::str& samples_path, const std::string& stream) {
        return std::make_unique<Stream>(path_of(samples_path), stream);
      }))
      .def("update", [](Stream& self) { without_gil([&] { self.update(); }); })
      .def("about", &Stream::about)
      .def("metrics", [](const Stream& self) {
        nb::dict result;
        for (const auto& [name, metric] : self.metrics()) {
          result[to_str(name)] = nb::make_tuple(metric.unit, metric.kind);
        }
        return result;
      });
  nb::class_<Walk>(module, "Walk", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream) {
        return std::make_unique<Walk>(path_of(run_path), stream);
      }))
      .def("identify", identify);
}

}  // namespace stepring::bindings
