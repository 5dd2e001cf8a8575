#include "files/event_import.h"
#include "journal/appender.h"
#include "objects.h"

namespace stepring::bindings {
namespace {

class EventLines {
 public:
  EventLines(const py::type& shape, py::object fit_id, py::object fit_span_id)
      : shape_(shape), fit_id_(std::move(fit_id)), fit_span_id_(std::move(fit_span_id)) {}

  files::EventImport import{tick};

  void add(py::handle given, py::handle about, py::handle state, files::EventImport::Place place) {
    require_instance(given, shape_);
    convert_.reset();
    Event& event = line_.event;
    event.time_ns = integer_or(time_ns_.of(given), 0);
    event.step = integer_or(step_.of(given), kNoStep);
    event.track = Track{id32(task_.of(given), fit_id_)} << 32 | id32(thread_.of(given), fit_id_);
    event.span_id = span_id_of(span_id_.of(given));
    const auto outcome = files::outcome_named(convert_.text(status_.of(given)));
    event.status = static_cast<Status>(outcome.value());
    line_.name = convert_.text(event_.of(given));
    line_.rank = static_cast<uint32_t>(integer_or(rank_.of(given), 0));
    line_.process.reset();
    if (const py::handle process = process_.of(given); !process.is_none()) {
      line_.process = convert_.text(process, "surrogatepass");
    }
    line_.missing_before = static_cast<uint64_t>(integer_or(missing_before_.of(given), 0));
    line_.sample = sample_.of(given).ptr() == Py_True;
    convert_.fill(line_.attributes, attributes_.of(given));
    convert_.fill(line_.about, about);
    convert_.fill(line_.state, state);
    if (const py::handle host = host_.of(given); !host.is_none()) {
      line_.about.set("host.name", files::Value::of_text(convert_.text(host)));
    }
    import.add(line_, place);
  }

 private:
  uint64_t span_id_of(py::handle given) {
    if (given.is_none()) return 0;
    if (PyUnicode_Check(given.ptr())) {
      const std::string_view text = convert_.text(given);
      const char* const end = text.data() + text.size();
      uint64_t id = 0;
      if (text.size() == 16 && std::from_chars(text.data(), end, id, 16).ptr == end) return id;
    }
    return fit_span_id_(given).cast<uint64_t>();
  }

  py::type shape_;
  Slot time_ns_{shape_, "time_ns"}, event_{shape_, "event"}, rank_{shape_, "rank"};
  Slot process_{shape_, "process"}, step_{shape_, "step"}, span_id_{shape_, "span_id"};
  Slot attributes_{shape_, "attributes"}, thread_{shape_, "thread"}, task_{shape_, "task"};
  Slot status_{shape_, "status"}, missing_before_{shape_, "missing_before"};
  Slot sample_{shape_, "sample"}, host_{shape_, "host"};
  py::object fit_id_;
  py::object fit_span_id_;
  Converter convert_{py::module_::import("builtins").attr("repr"), files::Value::kNested};
  files::EventLine line_;
};

py::dict write_event_lines(EventLines& self, const py::object& open,
                           const py::object& unit_and_kind, const py::object& number_in) {
  using namespace py::literals;
  using Source = files::EventImport::Source;
  py::object appender;
  self.import.write({
      .open = [&](const Source& source, uint64_t index, const About& about) -> journal::Appender& {
        const py::object name = source.name ? py::object(py::bytes(*source.name)) : py::none();
        appender = open(source.number, name, source.samples, index, about);
        return appender.cast<journal::Appender&>();
      },
      .unit_and_kind =
          [&](std::string_view metric) {
            return unit_and_kind(metric).cast<std::pair<std::string, std::string>>();
          },
      .number_in =
          [&](std::string_view text) { return number_in(text).cast<std::optional<double>>(); },
  });
  const auto& [events, samples, doubled, out_of_order] = self.import.counts();
  return py::dict("events"_a = events, "samples"_a = samples, "doubled"_a = doubled,
                  "out_of_order"_a = out_of_order);
}

}  // namespace

void bind_event_lines(py::module_& module) {
  py::register_local_exception<files::SortError>(module, "SortError", PyExc_OSError);
  module.attr("YEAR_NS") = files::kYearNs;
  py::class_<EventLines>(module, "EventLines", py::module_local(), py::is_final())
      .def(py::init<const py::type&, py::object, py::object>())
      .def("add",
           [](EventLines& self, py::handle line, const py::dict& about, const py::dict& state,
              int64_t file, int64_t number) { self.add(line, about, state, {file, number}); })
      .def("take",
           [](EventLines& self, const py::bytes& block, size_t at, int64_t number,
              const py::object& decode, int64_t file) {
             return take_lines(block, at, number, decode, [&](py::handle line, int64_t its) {
               self.add(line, py::none(), py::none(), {file, its});
               return true;
             });
           })
      .def("leave_out_misdated",
           [](EventLines& self, const py::object& tell) {
             self.import.leave_out_misdated([&](auto place) { tell(place.file, place.line); });
             return self.import.times();
           })
      .def("write", write_event_lines);
}

}  // namespace stepring::bindings
