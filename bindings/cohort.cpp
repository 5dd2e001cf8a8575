#include "spans/cohort.h"

#include "core.h"

namespace stepring::bindings {
namespace {

using namespace py::literals;
using spans::Cohort;

py::bytes marks(const Cohort& self, size_t place, size_t count) {
  const auto& rows = self.paces().at(place)->rows();
  std::vector<spans::StepMark> found(std::min(count, rows.size()));
  for (size_t i = 0; i < found.size(); ++i) found[i] = rows[i].mark;
  return {reinterpret_cast<const char*>(found.data()), found.size() * sizeof(found[0])};
}

void gather(Cohort& self, const std::vector<int64_t>& keys, bool consume, const py::buffer& out) {
  const py::buffer_info buffer = out.request(/*writable=*/true);
  const auto places = static_cast<py::ssize_t>(self.paces().size());
  const auto steps = static_cast<py::ssize_t>(keys.size());
  if (!buffer.item_type_is_equivalent_to<float>() || buffer.ndim != 3 ||
      buffer.shape[0] > spans::kPhaseLimit || buffer.shape[1] != places ||
      buffer.shape[2] != steps || !PyBuffer_IsContiguous(buffer.view(), 'C')) {
    throw py::value_error("out must be float32 [phase, place, key]");
  }
  without_gil([&] {
    self.gather(keys, consume, static_cast<size_t>(buffer.shape[0]),
                static_cast<float*>(buffer.ptr));
  });
}

py::list positions(const Cohort& self, bool in_pause) {
  py::list result;
  for (const auto& pace : self.paces()) {
    const spans::Position& at = in_pause ? pace->position_in_pause() : pace->position();
    result.append(py::dict(
        "key"_a = at.key, "step"_a = at.step, "phase"_a = int{at.phase},
        "reached"_a = int{at.reached}, "entered_ns"_a = at.entered_ns, "moved_ns"_a = at.moved_ns,
        "until_ns"_a = at.until_ns, "pace_ns"_a = at.pace_ns, "in_loop"_a = at.loops_open > 0,
        "training_over"_a = at.training_over, "completed"_a = pace->completed()));
  }
  return result;
}

}  // namespace

void bind_cohort(py::module_& module) {
  py::class_<Cohort>(module, "Cohort", py::module_local(), py::is_final())
      .def(py::init([](const py::str& path) { return std::make_unique<Cohort>(path_of(path)); }))
      .def("add", &Cohort::add)
      .def("read",
           [](Cohort& self, size_t count) {
             without_gil([&] { self.read(count); });
             std::vector<size_t> counts;
             for (const auto& pace : self.paces()) counts.push_back(pace->rows().size());
             return counts;
           })
      .def("find_leader",
           [](Cohort& self, size_t count) {
             return without_gil([&] { return self.find_leader(count); });
           })
      .def("marks", marks)
      .def("pass_over", &Cohort::pass_over)
      .def("gather", gather)
      .def("positions", positions, "in_pause"_a = false)
      .def("silences",
           [](const Cohort& self, size_t phase) {
             if (phase >= spans::kPhaseLimit) throw py::index_error();
             std::array<int64_t, 2> most{};
             for (const auto& pace : self.paces()) {
               const auto& own = pace->silences(static_cast<spans::Phase>(phase));
               most = {std::max(most[0], own[0]), std::max(most[1], own[1])};
             }
             return most;
           })
      .def("columns", [](const Cohort& self) {
        py::list result;
        for (const auto& [name, after, collective] : self.phases().columns()) {
          result.append(py::make_tuple(name, int{after}, collective));
        }
        return result;
      });
}

}  // namespace stepring::bindings
