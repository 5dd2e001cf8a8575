#include "../records.h"
#include "files/event_import.h"
#include "journal/appender.h"
#include "objects.h"

namespace stepring::bindings {
namespace {

class EventLines {
 public:
  EventLines(const nb::type_object& shape, nb::object fit_id, nb::object fit_span_id)
      : shape_(shape), fit_id_(std::move(fit_id)), fit_span_id_(std::move(fit_span_id)) {}

  files::EventImport import{tick};

  void add(nb::handle given, nb::handle about, nb::handle state, files::EventImport::Place place) {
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
    if (const nb::handle process = process_.of(given); !process.is_none()) {
      line_.process = convert_.text(process, "surrogatepass");
    }
    line_.missing_before = static_cast<uint64_t>(integer_or(missing_before_.of(given), 0));
    line_.sample = sample_.of(given).ptr() == Py_True;
    convert_.fill(line_.attributes, attributes_.of(given));
    convert_.fill(line_.about, about);
    convert_.fill(line_.state, state);
    if (const nb::handle host = host_.of(given); !host.is_none()) {
      line_.about.set("host.name", files::Value::of_text(convert_.text(host)));
    }
    import.add(line_, place);
  }

 private:
  uint64_t span_id_of(nb::handle given) {
    if (given.is_none()) return 0;
    if (PyUnicode_Check(given.ptr())) {
      const std::string_view text = convert_.text(given);
      const char* const end = text.data() + text.size();
      uint64_t id = 0;
      if (text.size() == 16 && std::from_chars(text.data(), end, id, 16).ptr == end) return id;
    }
    return nb::cast<uint64_t>(fit_span_id_(given));
  }

  nb::type_object shape_;
  Slot time_ns_{shape_, "time_ns"}, event_{shape_, "event"}, rank_{shape_, "rank"};
  Slot process_{shape_, "process"}, step_{shape_, "step"}, span_id_{shape_, "span_id"};
  Slot attributes_{shape_, "attributes"}, thread_{shape_, "thread"}, task_{shape_, "task"};
  Slot status_{shape_, "status"}, missing_before_{shape_, "missing_before"};
  Slot sample_{shape_, "sample"}, host_{shape_, "host"};
  nb::object fit_id_;
  nb::object fit_span_id_;
  Converter convert_{nb::module_::import_("builtins").attr("repr"), files::Value::kNested};
  files::EventLine line_;
};

nb::dict write_event_lines(EventLines& self, const nb::object& open,
                           const nb::object& unit_and_kind, const nb::object& number_in) {
  using Source = files::EventImport::Source;
  nb::object appender;
  self.import.write({
      .open = [&](const Source& source, uint64_t index, const About& about) -> journal::Appender& {
        const nb::object name =
            source.name ? nb::object(to_bytes(*source.name)) : nb::object(nb::none());
        appender = open(source.number, name, source.samples, index, about);
        return nb::cast<journal::Appender&>(appender);
      },
      .unit_and_kind =
          [&](std::string_view metric) {
            return nb::cast<std::pair<std::string, std::string>>(unit_and_kind(metric));
          },
      .number_in =
          [&](std::string_view text) { return nb::cast<std::optional<double>>(number_in(text)); },
  });
  const auto& [events, samples, doubled, out_of_order] = self.import.counts();
  return record({"events"_key = events, "samples"_key = samples, "doubled"_key = doubled,
                 "out_of_order"_key = out_of_order});
}

}  // namespace

void bind_event_lines(nb::module_& module) {
  nb::exception<files::SortError>(module, "SortError", PyExc_OSError);
  module.attr("YEAR_NS") = files::kYearNs;
  nb::class_<EventLines>(module, "EventLines", nb::is_final())
      .def(nb::init<const nb::type_object&, nb::object, nb::object>())
      .def("add",
           [](EventLines& self, nb::handle line, const nb::dict& about, const nb::dict& state,
              int64_t file, int64_t number) { self.add(line, about, state, {file, number}); })
      .def("take",
           [](EventLines& self, const nb::bytes& block, size_t at, int64_t number,
              const nb::object& decode, int64_t file) {
             return take_lines(block, at, number, decode, [&](nb::handle line, int64_t its) {
               self.add(line, nb::none(), nb::none(), {file, its});
               return true;
             });
           })
      .def("leave_out_misdated",
           [](EventLines& self, const nb::object& tell) {
             self.import.leave_out_misdated([&](auto place) { tell(place.file, place.line); });
             return self.import.times();
           })
      .def("write", write_event_lines);
}

}  // namespace stepring::bindings
