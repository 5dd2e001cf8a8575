#include "core.h"
#include "records.h"
#include "steps/file_calls.h"
#include "steps/replay.h"
#include "steps/step_reader.h"

namespace stepring::bindings {
namespace {

using namespace nb::literals;
using spans::StepReader;

// The memory of a contiguous array of `Row`, held for as long as this is.
template <typename Row>
class Array {
 public:
  explicit Array(nb::handle given, int dimensions = 1) {
    const int flags = PyBUF_C_CONTIGUOUS | (std::is_const_v<Row> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(given.ptr(), &view_, flags | PyBUF_FORMAT) != 0)
      throw nb::python_error();
    if (view_.ndim != dimensions || view_.itemsize != sizeof(Row)) {
      PyBuffer_Release(&view_);
      throw nb::value_error("an array has the wrong type");
    }
  }
  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&view_); }

  std::string_view format() const { return view_.format; }
  size_t length(int axis) const { return static_cast<size_t>(view_.shape[axis]); }
  std::span<Row> rows() const {
    return {static_cast<Row*>(view_.buf), static_cast<size_t>(view_.len) / sizeof(Row)};
  }

 private:
  Py_buffer view_;
};

nb::bytes marks(const StepReader& self, size_t place, size_t count) {
  const auto& rows = self.timers().at(place)->rows();
  std::vector<spans::StepMark> found(std::min(count, rows.size()));
  for (size_t i = 0; i < found.size(); ++i) found[i] = rows[i].mark;
  return to_bytes(found);
}

nb::tuple gather(StepReader& self, const std::vector<int64_t>& keys, bool consume, nb::handle out) {
  const Array<float> seconds(out, 3);
  if (seconds.format() != "f" || seconds.length(0) > spans::kPhaseLimit ||
      seconds.length(1) != self.timers().size() || seconds.length(2) != keys.size()) {
    throw nb::value_error("out must be float32 [phase, place, key]");
  }
  const spans::Operations operations = without_gil(
      [&] { return self.gather(keys, consume, seconds.length(0), seconds.rows().data()); });
  return nb::make_tuple(to_bytes(operations.rows), to_bytes(operations.attributes),
                        to_bytes(operations.sizes));
}

void bind_replay(nb::module_& module) {
  using spans::Replay;
  nb::class_<Replay>(module, "Replay", nb::is_final())
      .def(nb::new_([](nb::handle operations, nb::handle calls, size_t places, size_t steps) {
        const Array<const spans::Operation> first(operations);
        const Array<const spans::Call> second(calls);
        const auto rows = first.rows();
        const auto roles = second.rows();
        const auto outside = [&](const spans::Operation& each) {
          return static_cast<size_t>(each.place) >= places ||
                 static_cast<size_t>(each.step) >= steps;
        };
        if (rows.size() != roles.size() || std::ranges::any_of(rows, outside)) {
          throw nb::value_error("the operations are not of this window");
        }
        return without_gil([&] { return std::make_unique<Replay>(rows, roles, places, steps); });
      }))
      .def("pieces", [](const Replay& self) { return to_bytes(self.pieces()); })
      .def("transfers", [](const Replay& self) { return to_bytes(self.transfers()); })
      .def("played", [](const Replay& self) { return to_bytes(self.played()); })
      .def_prop_ro("cyclic", &Replay::cyclic)
      .def("run", [](const Replay& self, nb::handle work, nb::handle transfers) {
        const Array<const double> first(work), second(transfers);
        const auto pieces = first.rows(), calls = second.rows();
        if (pieces.size() != self.pieces().size() || calls.size() != self.transfers().size()) {
          throw nb::value_error("give the seconds of each piece and of each transfer");
        }
        return to_bytes(without_gil([&] { return self.run(pieces, calls); }));
      });
}

void bind_file_calls(nb::module_& module) {
  using spans::FileCalls;
  nb::class_<FileCalls>(module, "FileCalls", nb::is_final())
      .def(nb::new_([](const nb::str& path, const std::string& stream,
                       std::map<std::string, uint16_t, std::less<>> kinds) {
        return std::make_unique<FileCalls>(path_of(path), stream, std::move(kinds));
      }))
      .def("between", [](FileCalls& self, int64_t from_ns, int64_t until_ns) {
        return to_bytes(without_gil([&] { return self.between(from_ns, until_ns); }));
      });
}

nb::list positions(const StepReader& self, bool in_pause) {
  const WithoutCollections paused;
  nb::list result;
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

void bind_steps(nb::module_& module) {
  bind_replay(module);
  bind_file_calls(module);
  nb::class_<StepReader>(module, "StepReader", nb::is_final())
      .def(nb::new_([](const nb::str& path, std::map<std::string, int> kept, size_t threads) {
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
               throw nb::value_error("give each a shift");
             return without_gil([&] { return self.align(until, shifts_ns); });
           })
      .def("marks", marks)
      .def("texts",
           [](const StepReader& self) {
             nb::list texts;
             for (const std::string& each : self.vocabulary().texts()) texts.append(each);
             return texts;
           })
      .def("layouts",
           [](const StepReader& self) {
             nb::list result;
             for (const auto& timer : self.timers()) result.append(timer->operations().layout());
             return result;
           })
      .def("gather", gather)
      .def("latest",
           [](const StepReader& self) {
             const spans::Operations found = without_gil([&] { return self.latest(); });
             return nb::make_tuple(to_bytes(found.rows), to_bytes(found.attributes));
           })
      .def("positions", positions, "in_pause"_a = false)
      .def("silences",
           [](const StepReader& self, size_t phase) {
             if (phase >= spans::kPhaseLimit) throw nb::index_error();
             std::array<int64_t, 2> most{};
             for (const auto& timer : self.timers()) {
               const auto& own = timer->silences(static_cast<spans::Phase>(phase));
               most = {std::max(most[0], own[0]), std::max(most[1], own[1])};
             }
             return most;
           })
      .def("phases", [](const StepReader& self) {
        nb::list result;
        for (const auto& [name, after, collective] : self.phases().columns()) {
          result.append(nb::make_tuple(name, int{after}, collective));
        }
        return result;
      });
}

}  // namespace stepring::bindings
