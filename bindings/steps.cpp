#include "core.h"
#include "spans/step_reader.h"

namespace stepring::bindings {
namespace {

using namespace py::literals;
using spans::StepReader;

template <typename Row>
py::bytes to_bytes(const std::vector<Row>& rows) {
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)};
}

py::bytes marks(const StepReader& self, size_t place, size_t count) {
  const auto& rows = self.timers().at(place)->rows();
  std::vector<spans::StepMark> found(std::min(count, rows.size()));
  for (size_t i = 0; i < found.size(); ++i) found[i] = rows[i].mark;
  return to_bytes(found);
}

py::tuple gather(StepReader& self, const std::vector<int64_t>& keys, bool consume,
                 const py::buffer& out) {
  const py::buffer_info buffer = out.request(/*writable=*/true);
  const auto places = static_cast<py::ssize_t>(self.timers().size());
  const auto steps = static_cast<py::ssize_t>(keys.size());
  if (!buffer.item_type_is_equivalent_to<float>() || buffer.ndim != 3 ||
      buffer.shape[0] > spans::kPhaseLimit || buffer.shape[1] != places ||
      buffer.shape[2] != steps || !PyBuffer_IsContiguous(buffer.view(), 'C')) {
    throw py::value_error("out must be float32 [phase, place, key]");
  }
  const spans::Operations operations = without_gil([&] {
    return self.gather(keys, consume, static_cast<size_t>(buffer.shape[0]),
                       static_cast<float*>(buffer.ptr));
  });
  return py::make_tuple(to_bytes(operations.rows), to_bytes(operations.attributes));
}

py::list positions(const StepReader& self, bool in_pause) {
  py::list result;
  for (const auto& timer : self.timers()) {
    const spans::Position& at = in_pause ? timer->position_in_pause() : timer->position();
    result.append(py::dict(
        "key"_a = at.key, "step"_a = at.step, "phase"_a = int{at.phase},
        "reached"_a = int{at.reached}, "entered_ns"_a = at.entered_ns, "moved_ns"_a = at.moved_ns,
        "until_ns"_a = at.until_ns, "step_ns"_a = at.step_ns, "in_loop"_a = at.loops_open > 0,
        "training_over"_a = at.training_over, "completed"_a = timer->completed()));
  }
  return result;
}

}  // namespace

void bind_steps(py::module_& module) {
  py::class_<StepReader>(module, "StepReader", py::module_local(), py::is_final())
      .def(py::init([](const py::str& path, std::map<std::string, bool> kept) {
        return std::make_unique<StepReader>(path_of(path), std::move(kept));
      }))
      .def("add", &StepReader::add)
      .def("read",
           [](StepReader& self, size_t count) {
             without_gil([&] { self.read(count); });
             std::vector<size_t> counts;
             for (const auto& timer : self.timers()) counts.push_back(timer->rows().size());
             return counts;
           })
      .def("find_leader",
           [](StepReader& self, size_t count) {
             return without_gil([&] { return self.find_leader(count); });
           })
      .def("marks", marks)
      .def("texts", [](const StepReader& self) { return self.vocabulary().texts(); })
      .def("layouts",
           [](const StepReader& self) {
             py::list result;
             for (const auto& timer : self.timers()) result.append(timer->operations().layout());
             return result;
           })
      .def("gather", gather)
      .def("positions", positions, "in_pause"_a = false)
      .def("silences",
           [](const StepReader& self, size_t phase) {
             if (phase >= spans::kPhaseLimit) throw py::index_error();
             std::array<int64_t, 2> most{};
             for (const auto& timer : self.timers()) {
               const auto& own = timer->silences(static_cast<spans::Phase>(phase));
               most = {std::max(most[0], own[0]), std::max(most[1], own[1])};
             }
             return most;
           })
      .def("phases", [](const StepReader& self) {
        py::list result;
        for (const auto& [name, after, collective] : self.phases().columns()) {
          result.append(py::make_tuple(name, int{after}, collective));
        }
        return result;
      });
}

}  // namespace stepring::bindings
