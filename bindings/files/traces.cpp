#include <cmath>

#include "files/trace_import.h"
#include "journal/appender.h"
#include "objects.h"

namespace stepring::bindings {
namespace {

using files::TraceSpans;
using files::TraceWords;

Converter args_converter() {
  return {nb::module_::import_("json").attr("dumps"), files::Value::kText};
}

OwnedSlice make_slice(int64_t start_ns, int64_t end_ns, const nb::str& name, Track track,
                      std::optional<int64_t> step, const std::optional<std::string>& status,
                      const nb::dict& attributes) {
  const auto outcome = status ? files::outcome_named(*status) : files::Outcome::kSingle;
  if (!outcome) throw nb::value_error("no such status");
  Converter convert = args_converter();
  files::Slice slice{start_ns, end_ns, step.value_or(kNoStep), track, *outcome, convert.text(name)};
  convert.fill(slice.attributes, attributes);
  return OwnedSlice(slice);
}

nb::dict attributes_of(const OwnedSlice& slice) {
  using files::Value;
  nb::dict result;
  const files::Slice view = slice.view();
  for (const auto& [key, value] : view.attributes) {
    result[to_str(key)] = value.type >= Value::kText      ? nb::cast(value.text)
                          : value.type == Value::kInteger ? nb::cast(value.integer)
                          : value.type == Value::kFloat   ? nb::cast(value.real)
                                                          : nb::cast(value.type == Value::kTrue);
  }
  return result;
}

class TraceLines {
 public:
  TraceLines(std::shared_ptr<TraceWords> words, const nb::type_object& shape, nb::object fit_id)
      : import(std::move(words), tick), shape_(shape), fit_id_(std::move(fit_id)) {}

  files::TraceImport import;

  void add(uint32_t process, const OwnedSlice& slice, nb::handle id) {
    convert_.reset();
    files::Slice view = slice.view();
    import.add(process, view, convert_.identity(id));
  }

  bool take(nb::handle given) {
    require_instance(given, shape_);
    convert_.reset();
    files::Slice& slice = line_.slice;
    const std::string_view phase = convert_.text(phase_.of(given));
    line_.is_metadata = phase == "M";
    if (!line_.is_metadata) {
      const bool is_span = phase == "X";
      const nb::handle start = ts_.of(given), length = dur_.of(given);
      if (start.is_none() || (is_span && length.is_none())) return false;
      slice.start_ns = as_ns(start);
      slice.end_ns = slice.start_ns + (is_span ? as_ns(length) : 0);
      slice.outcome = is_span ? files::Outcome::kOk : files::Outcome::kSingle;
      slice.step = kNoStep;
      slice.track = id32(tid_.of(given), fit_id_);
      line_.category = convert_.text(category_.of(given));
      line_.id = convert_.identity(id_.of(given));
    }
    slice.name = convert_.text(name_.of(given));
    line_.pid = static_cast<uint64_t>(integer_or(pid_.of(given), 0));
    convert_.fill(slice.attributes, args_.of(given));
    return import.take(line_);
  }

 private:
  static int64_t as_ns(nb::handle microseconds) {
    if (!PyFloat_Check(microseconds.ptr())) return integer_or(microseconds, 0) * 1000;
    return std::llrint(PyFloat_AS_DOUBLE(microseconds.ptr()) * 1000);
  }

  nb::type_object shape_;
  Slot id_{shape_, "id"}, name_{shape_, "name"}, category_{shape_, "cat"}, pid_{shape_, "pid"};
  Slot tid_{shape_, "tid"}, ts_{shape_, "ts"}, dur_{shape_, "dur"}, phase_{shape_, "ph"};
  Slot args_{shape_, "args"};
  nb::object fit_id_;
  Converter convert_ = args_converter();
  files::TraceLine line_;
};

void bind_slice(nb::module_& module) {
  nb::class_<OwnedSlice>(module, "Slice", nb::is_final())
      .def(nb::new_(&make_slice))
      .def_ro("start_ns", &OwnedSlice::start_ns)
      .def_ro("end_ns", &OwnedSlice::end_ns)
      .def_prop_ro("name", [](const OwnedSlice& self) { return self.view().name; })
      .def_prop_ro("meaning", [](const OwnedSlice& self) { return files::meaning_of(self.view()); })
      .def_prop_ro("is_span", [](const OwnedSlice& self) { return self.view().is_span(); })
      .def_prop_ro("attributes", attributes_of);
}

}  // namespace

void bind_traces(nb::module_& module) {
  using journal::Appender;
  bind_slice(module);

  nb::class_<TraceWords>(module, "TraceWords", nb::is_final())
      .def(nb::init<>())
      .def("name_file", &TraceWords::name_file)
      .def("translate", [](TraceWords& self, const OwnedSlice& slice, std::string_view category) {
        files::Slice view = slice.view();
        self.translate(view, category);
        return OwnedSlice(view);
      });

  nb::class_<TraceSpans>(module, "TraceSpans", nb::is_final())
      .def(nb::init<>())
      .def_rw("trains", &TraceSpans::trains)
      .def_rw("exported", &TraceSpans::exported)
      .def_rw("end_ns", &TraceSpans::end_ns)
      .def_prop_ro("first_ns", &TraceSpans::first_ns)
      .def("has", &TraceSpans::has)
      .def("note", [](TraceSpans& self, const OwnedSlice& slice) { self.note(slice.view()); })
      .def("write",
           [](TraceSpans& self, Appender& appender, const OwnedSlice& slice) {
             files::Slice view = slice.view();
             self.write(appender, view);
           })
      .def("write_ends", &TraceSpans::write_ends);

  nb::class_<TraceLines>(module, "TraceLines", nb::is_final())
      .def(nb::init<std::shared_ptr<TraceWords>, const nb::type_object&, nb::object>())
      .def("add", &TraceLines::add, nb::arg(), nb::arg(), nb::arg().none())
      .def("follow",
           [](TraceLines& self, std::string_view host, uint64_t pid, uint32_t process,
              std::shared_ptr<TraceSpans> spans) {
             self.import.follow(host, pid, process, std::move(spans));
           })
      .def("follow_none", [](TraceLines& self) { self.import.follow_none(); })
      .def("take",
           [](TraceLines& self, const nb::bytes& block, size_t at, int64_t number,
              const nb::object& decode) {
             return take_lines(block, at, number, decode,
                               [&](nb::handle line, int64_t) { return self.take(line); });
           })
      .def("middle_ns",
           [](TraceLines& self, const std::vector<int64_t>& marks) {
             return self.import.middle_ns(marks);
           })
      .def("write", [](TraceLines& self, uint32_t process, TraceSpans& spans, int64_t middle_ns,
                       Appender& appender, const nb::object& begin, const nb::object& tell) {
        const files::TraceImport::Output output{
            appender, [&](int64_t first_ns) { begin(first_ns); },
            [&](const files::Slice& slice) { tell(OwnedSlice(slice)); }};
        return self.import.write(process, spans, middle_ns, output);
      });
}

}  // namespace stepring::bindings
