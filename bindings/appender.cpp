#include "journal/appender.h"

#include "core.h"
#include "spans/folder.h"

namespace stepring::bindings {
namespace {

using journal::Appender;

// A lone surrogate becomes its escape, in `spare`.
std::string_view utf8_of(nb::handle text, std::string& spare) {
  Py_ssize_t size = 0;
  if (const char* start = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {start, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  return spare = view_of(text.attr("encode")("utf-8", "backslashreplace"));
}

bool add_value(AttributeBuilder& builder, NameId key, nb::handle value) {
  std::string spare;
  if (PyBool_Check(value.ptr())) return builder.add_bool(key, value.ptr() == Py_True);
  if (PyFloat_Check(value.ptr())) return builder.add_float(key, PyFloat_AS_DOUBLE(value.ptr()));
  if (PyUnicode_Check(value.ptr())) return builder.add_text(key, utf8_of(value, spare));
  if (!PyLong_Check(value.ptr())) return false;
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow == 0 ? builder.add_integer(key, number)
                       : builder.add_text(key, nb::str(value).c_str());
}

void add(Appender& self, int64_t time_ns, const nb::str& name, std::optional<int64_t> step,
         const nb::dict& attributes, Track track, uint64_t span_id, unsigned status, bool sample) {
  if (step && (*step < 0 || *step > kMaxStep)) throw nb::value_error("the step is out of range");
  if (status >= kStatusNames.size()) throw nb::value_error("no such status");
  AttributeBuilder builder;
  std::string spare;
  for (const auto [text, value] : attributes) {
    const auto key = PyUnicode_Check(text.ptr()) ? self.key(utf8_of(text, spare)) : std::nullopt;
    if (!key || !add_value(builder, *key, value)) ++self.state().losses[kBadAttributes];
  }
  Event event;
  event.time_ns = time_ns;
  event.step = step.value_or(kNoStep);
  event.track = track;
  if (sample) event.kind = Kind::kSample;
  event.span_id = span_id;
  event.status = static_cast<Status>(status);
  self.add(utf8_of(name, spare), event, builder);
}

void describe(Appender& self, std::optional<uint32_t> rank, std::optional<bool> child,
              std::optional<bool> steps_given, const std::map<std::string, uint64_t>& losses) {
  self.state().rank = rank.value_or(self.state().rank);
  if (child) self.set_flag(kChild, *child);
  if (steps_given) self.set_flag(kStepsGiven, *steps_given);
  for (const auto& [kind, count] : losses) self.raise_loss(kind, count);
}

}  // namespace

void bind_appender(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Appender>(module, "Appender", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream, const About& about,
                       uint64_t max_bytes) {
        if (encode_about(about).size() > kMaxAboutBytes) {
          throw nb::value_error("the resource attributes exceed 24 KiB");
        }
        return without_gil([&, path = path_of(run_path)] {
          return std::make_unique<Appender>(path, stream, about, max_bytes,
                                            spans::folder(path, stream));
        });
      }))
      .def("add", add, "time_ns"_a, "name"_a, "step"_a.none(), "attributes"_a, "track"_a = 0,
           "span_id"_a = 0, "status"_a = 0, "sample"_a = false)
      .def("describe", describe, nb::kw_only(), "rank"_a = nb::none(), "child"_a = nb::none(),
           "steps_given"_a = nb::none(), "losses"_a = nb::dict())
      .def("skip_to", &Appender::skip_to)
      .def(
          "commit",
          [](Appender& self, int64_t alive_ns) { without_gil([&] { self.commit(alive_ns); }); },
          nb::kw_only(), "alive_ns"_a = 0)
      .def_prop_ro("cursor", &Appender::cursor)
      .def_prop_ro("latest_ns", &Appender::latest_ns)
      .def_prop_ro("ended", &Appender::ended);
}

}  // namespace stepring::bindings
