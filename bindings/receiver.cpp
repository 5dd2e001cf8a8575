#include "core.h"
#include "receive/schema.h"
#include "receive/stream.h"

namespace stepring::bindings {
namespace {

py::dict dict_of_pairs(std::span<const receive::Pair> pairs) {
  py::dict values;
  for (const auto& [key, value] : pairs) values[py::cast(key)] = py::cast(value);
  return values;
}

std::unique_ptr<receive::Request> read_request(const py::bytes& body, size_t max_records,
                                               const py::function& span_id_of) {
  auto request = without_gil([&, bytes = std::string_view(body)] {
    return std::make_unique<receive::Request>(bytes, max_records);
  });
  request->derive_span_ids(
      [&](const receive::Value& value) { return span_id_of(value).cast<uint64_t>(); });
  return request;
}

py::list stretches_of(const receive::Request& self) {
  py::list stretches;
  for (const auto& [origin, records] : self.stretches()) {
    stretches.append(py::make_tuple(origin.resource, origin.numbered, origin.job, origin.trace,
                                    py::bytes(std::string(origin.own_trace)), records));
  }
  return stretches;
}

py::tuple resource_of(const receive::Request& self, size_t place) {
  const receive::Resource& resource = self.resources().at(place);
  return py::make_tuple(resource.rank, dict_of_pairs(self.pairs(resource.attributes)));
}

py::tuple record_of(const receive::Request& self, size_t place) {
  const receive::Record& record = self.records().at(place);
  const Event& event = record.event;
  return py::make_tuple(event.time_ns, record.name,
                        event.step == kNoStep ? std::nullopt : std::optional(event.step),
                        dict_of_pairs(self.pairs(record.attributes)), event.track, event.span_id);
}

uint64_t store_batches(
    const receive::Request& self,
    const std::vector<std::pair<receive::Stream*, std::vector<receive::Range>>>& given) {
  std::vector<receive::StreamBatch> batches;
  for (const auto& [stream, ranges] : given) batches.push_back({stream, ranges});
  return without_gil([&] { return receive::store(self, batches); });
}

}  // namespace

void bind_receiver(py::module_& module) {
  using receive::Request;
  using receive::Stream;
  py::register_local_exception<receive::Malformed>(module, "MalformedError", PyExc_ValueError);
  py::register_local_exception<receive::TooManyRecords>(module, "TooManyRecordsError",
                                                        PyExc_ValueError);
  module.attr("RECEIVED") = receive::kReceived;
  module.def("is_traces_request", [](const py::bytes& body) {
    return without_gil(
        [bytes = std::string_view(body)] { return receive::is_traces_request(bytes); });
  });

  py::class_<Stream>(module, "ReceivedStream", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream, const About& about,
                       uint64_t max_bytes) {
        return without_gil([&, path = path_of(run_path)] {
          return std::make_unique<Stream>(path, stream, about, max_bytes);
        });
      }))
      .def("rest", [](Stream& self) { without_gil([&] { self.rest(); }); })
      .def_property_readonly("ours", &Stream::ours)
      .def_property_readonly("cursor", [](const Stream& self) { return self.appender().cursor(); })
      .def_property_readonly("latest_ns",
                             [](const Stream& self) { return self.appender().latest_ns(); })
      .def_property_readonly("ended", [](const Stream& self) { return self.appender().ended(); });
  module.def("deleted_streams", [](std::vector<Stream*> streams) {
    without_gil([&] { std::erase_if(streams, [](Stream* each) { return !each->deleted(); }); });
    return py::cast(streams, py::return_value_policy::reference);
  });

  py::class_<Request>(module, "LogsRequest", py::module_local(), py::is_final())
      .def(py::init(&read_request), py::keep_alive<1, 2>())
      .def_property_readonly("unusable", &Request::unusable)
      .def("stretches", stretches_of)
      .def("resource", resource_of)
      .def("encoded_resources",
           [](const Request& self) {
             py::list encoded;
             for (const auto& each : self.resources()) encoded.append(py::bytes(each.encoded));
             return encoded;
           })
      .def("record", record_of)
      .def("store", store_batches);
}

}  // namespace stepring::bindings
