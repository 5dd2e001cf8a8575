#include "files/perfetto.h"
#include "files/trace_export.h"
#include "objects.h"

namespace stepring::bindings {
namespace {

files::Write writing_to(nb::object write) {
  return [write](std::string_view bytes) { write(to_bytes(bytes)); };
}

files::Advance advancing(const nb::object& advance) {
  return [&](uint64_t events) {
    tick();
    advance(events);
  };
}

}  // namespace

void bind_exports(nb::module_& module) {
  using files::PerfettoTrace;
  using files::SliceSource;
  nb::class_<SliceSource>(module, "SliceSource", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream, int64_t shift_ns,
                       int64_t last_ns) {
        return SliceSource{path_of(run_path), stream, shift_ns, last_ns};
      }));

  nb::class_<PerfettoTrace>(module, "PerfettoTrace", nb::is_final())
      .def(nb::new_([](const nb::object& write) {
        return std::make_unique<PerfettoTrace>(writing_to(write));
      }))
      .def("track", &PerfettoTrace::track)
      .def("count", &PerfettoTrace::count)
      .def("add_row",
           [](PerfettoTrace& self, std::string_view title, uint64_t parent, uint64_t order,
              const nb::list& given) {
             std::vector<files::Slice> slices;
             for (const nb::handle each : given)
               slices.push_back(nb::cast<OwnedSlice&>(each).view());
             self.add_row(title, parent, order, slices);
           })
      .def("add_process",
           [](PerfettoTrace& self, uint64_t parent, const SliceSource& source,
              const nb::object& advance) { self.add_process(parent, source, advancing(advance)); })
      .def("flush", &PerfettoTrace::flush);

  module.def("write_trace", [](const SliceSource& source, uint64_t pid, uint32_t rank,
                               int64_t first_ns, const std::string& host,
                               const std::string& description, const nb::object& hash,
                               const nb::object& write, const nb::object& advance) {
    const auto hash_of = [&](std::string_view name) { return nb::cast<std::string>(hash(name)); };
    files::write_trace({pid, rank, first_ns, host, description, hash_of}, source, writing_to(write),
                       advancing(advance));
  });
}

}  // namespace stepring::bindings
