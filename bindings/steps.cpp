#include "core.h"
#include "records.h"
#include "steps/file_calls.h"
#include "steps/replay.h"
#include "steps/step_reader.h"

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
  return py::make_tuple(to_bytes(operations.rows), to_bytes(operations.attributes),
                        to_bytes(operations.sizes));
}

template <typename Row>
std::span<const Row> rows_of(const py::buffer_info& buffer) {
  if (buffer.ndim != 1 || buffer.itemsize != sizeof(Row) ||
      !PyBuffer_IsContiguous(buffer.view(), 'C')) {
    throw py::value_error("an array has the wrong type");
  }
  return {static_cast<const Row*>(buffer.ptr), static_cast<size_t>(buffer.size)};
}

void bind_replay(py::module_& module) {
  using spans::Replay;
  py::class_<Replay>(module, "Replay", py::module_local(), py::is_final())
      .def(py::init([](const py::buffer& operations, const py::buffer& calls, size_t places,
                       size_t steps) {
        const py::buffer_info first = operations.request(), second = calls.request();
        const auto rows = rows_of<spans::Operation>(first);
        const auto roles = rows_of<spans::Call>(second);
        const auto outside = [&](const spans::Operation& each) {
          return static_cast<size_t>(each.place) >= places ||
                 static_cast<size_t>(each.step) >= steps;
        };
        if (rows.size() != roles.size() || std::ranges::any_of(rows, outside)) {
          throw py::value_error("the operations are not of this window");
        }
        return without_gil([&] { return std::make_unique<Replay>(rows, roles, places, steps); });
      }))
      .def("pieces", [](const Replay& self) { return to_bytes(self.pieces()); })
      .def("transfers", [](const Replay& self) { return to_bytes(self.transfers()); })
      .def("played", [](const Replay& self) { return to_bytes(self.played()); })
      .def_property_readonly("cyclic", &Replay::cyclic)
      .def("run", [](const Replay& self, const py::buffer& work, const py::buffer& transfers) {
        const py::buffer_info first = work.request(), second = transfers.request();
        const auto pieces = rows_of<double>(first), calls = rows_of<double>(second);
        if (pieces.size() != self.pieces().size() || calls.size() != self.transfers().size()) {
          throw py::value_error("give the seconds of each piece and of each transfer");
        }
        return to_bytes(without_gil([&] { return self.run(pieces, calls); }));
      });
}

void bind_file_calls(py::module_& module) {
  using spans::FileCalls;
  py::class_<FileCalls>(module, "FileCalls", py::module_local(), py::is_final())
      .def(py::init([](const py::str& path, const std::string& stream,
                       std::map<std::string, uint16_t, std::less<>> kinds) {
        return std::make_unique<FileCalls>(path_of(path), stream, std::move(kinds));
      }))
      .def("between", [](FileCalls& self, int64_t from_ns, int64_t until_ns) {
        return to_bytes(without_gil([&] { return self.between(from_ns, until_ns); }));
      });
}

py::list positions(const StepReader& self, bool in_pause) {
  py::list result;
  for (const auto& timer : self.timers()) {
    const spans::Position& at = in_pause ? timer->position_in_pause() : timer->position();
    result.append(record(
        {"key"_key = at.key, "step"_key = at.step, "phase"_key = int{at.phase},
         "reached"_key = int{at.reached}, "entered_ns"_key = at.entered_ns,
         "moved_ns"_key = at.moved_ns, "until_ns"_key = at.until_ns, "step_ns"_key = at.step_ns,
         "in_loop"_key = at.loops_open > 0, "training_over"_key = at.training_over,
         "completed"_key = timer->completed(), "at_edge"_key = at.at_edge,
         "edge_key"_key = at.edge_key, "sat_out"_key = timer->sat_out(),
         "whole"_key = timer->lately_whole() && !timer->operations().overflowed()}));
  }
  return result;
}

}  // namespace

void bind_steps(py::module_& module) {
  bind_replay(module);
  bind_file_calls(module);
  py::class_<StepReader>(module, "StepReader", py::module_local(), py::is_final())
      .def(py::init([](const py::str& path, std::map<std::string, int> kept, size_t threads) {
        return std::make_unique<StepReader>(path_of(path), std::move(kept), threads);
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
      .def("align",
           [](StepReader& self, int64_t until, const std::vector<int64_t>& shifts_ns) {
             if (shifts_ns.size() != self.timers().size())
               throw py::value_error("give each a shift");
             return without_gil([&] { return self.align(until, shifts_ns); });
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
      .def("latest",
           [](const StepReader& self) {
             const spans::Operations found = without_gil([&] { return self.latest(); });
             return py::make_tuple(to_bytes(found.rows), to_bytes(found.attributes));
           })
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
