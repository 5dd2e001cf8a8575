#include "core.h"
#include "receive/schema.h"
#include "receive/stream.h"

namespace stepring::bindings {
namespace {

nb::dict dict_of_pairs(std::span<const receive::Pair> pairs) {
  nb::dict values;
  for (const auto& [key, value] : pairs) values[nb::cast(key)] = nb::cast(value);
  return values;
}

// Keeps the bytes that the records point into.
struct LogsRequest : receive::Request {
  LogsRequest(nb::bytes given, size_t max_records, const nb::callable& span_id_of)
      : Request(without_gil([&] { return Request(view_of(given), max_records); })),
        body(std::move(given)) {
    derive_span_ids([&](const receive::Value& id) { return nb::cast<uint64_t>(span_id_of(id)); });
  }

  nb::bytes body;
};

nb::list stretches_of(const LogsRequest& self) {
  nb::list stretches;
  for (const auto& [origin, records] : self.stretches()) {
    stretches.append(nb::make_tuple(origin.resource, origin.numbered, origin.job, origin.trace,
                                    to_bytes(origin.own_trace), records));
  }
  return stretches;
}

nb::tuple resource_of(const LogsRequest& self, size_t place) {
  const receive::Resource& resource = self.resources().at(place);
  return nb::make_tuple(resource.rank, dict_of_pairs(self.pairs(resource.attributes)));
}

nb::tuple record_of(const LogsRequest& self, size_t place) {
  const receive::Record& record = self.records().at(place);
  const Event& event = record.event;
  return nb::make_tuple(event.time_ns, record.name,
                        event.step == kNoStep ? std::nullopt : std::optional(event.step),
                        dict_of_pairs(self.pairs(record.attributes)), event.track, event.span_id);
}

uint64_t store_batches(
    const LogsRequest& self,
    const std::vector<std::pair<receive::Stream*, std::vector<receive::Range>>>& given) {
  std::vector<receive::StreamBatch> batches;
  for (const auto& [stream, ranges] : given) batches.push_back({stream, ranges});
  return without_gil([&] { return receive::store(self, batches); });
}

}  // namespace

void bind_receiver(nb::module_& module) {
  using receive::Stream;
  nb::exception<receive::Malformed>(module, "MalformedError", PyExc_ValueError);
  nb::exception<receive::TooManyRecords>(module, "TooManyRecordsError", PyExc_ValueError);
  module.attr("RECEIVED") = receive::kReceived;
  module.def("is_traces_request", [](const nb::bytes& body) {
    return without_gil([&] { return receive::is_traces_request(view_of(body)); });
  });

  nb::class_<Stream>(module, "ReceivedStream", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream, const About& about,
                       uint64_t max_bytes) {
        return without_gil([&, path = path_of(run_path)] {
          return std::make_unique<Stream>(path, stream, about, max_bytes);
        });
      }))
      .def("rest", [](Stream& self) { without_gil([&] { self.rest(); }); })
      .def_prop_ro("ours", &Stream::ours)
      .def_prop_ro("cursor", [](const Stream& self) { return self.appender().cursor(); })
      .def_prop_ro("latest_ns", [](const Stream& self) { return self.appender().latest_ns(); })
      .def_prop_ro("ended", [](const Stream& self) { return self.appender().ended(); });
  module.def("deleted_streams", [](std::vector<Stream*> streams) {
    without_gil([&] { std::erase_if(streams, [](Stream* each) { return !each->deleted(); }); });
    return nb::cast(streams, nb::rv_policy::reference);
  });

  nb::class_<LogsRequest>(module, "LogsRequest", nb::is_final())
      .def(nb::init<nb::bytes, size_t, const nb::callable&>())
      .def_prop_ro("unusable", &LogsRequest::unusable)
      .def("stretches", stretches_of)
      .def("resource", resource_of)
      .def("encoded_resources",
           [](const LogsRequest& self) {
             nb::list encoded;
             for (const auto& each : self.resources()) encoded.append(to_bytes(each.encoded));
             return encoded;
           })
      .def("record", record_of)
      .def("store", store_batches);
}

}  // namespace stepring::bindings
