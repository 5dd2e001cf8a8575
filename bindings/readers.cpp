#include "core.h"
#include "lines/feed.h"
#include "otlp/feed.h"
#include "spans/summary.h"
#include "spans/table.h"
#include "spans/timeline.h"

namespace stepring::bindings {
namespace {

using namespace py::literals;

py::object step_or_none(int64_t step) { return step == kNoStep ? py::none() : py::cast(step); }

py::dict to_dict(std::string_view attributes, const Names& names) {
  py::dict result;
  for_each_attribute(attributes, [&](const Attribute& attribute) {
    result[py::str(names[attribute.key])] =
        attribute.type == Type::kText      ? py::cast(attribute.text)
        : attribute.type == Type::kInteger ? py::cast(attribute.integer)
        : attribute.type == Type::kFloat   ? py::cast(attribute.real)
                                           : py::cast(attribute.type == Type::kTrue);
  });
  return result;
}

py::dict to_dict(const spans::Moment& moment, const Names& names) {
  py::list open_spans;
  for (const NameId name : moment.open_spans) open_spans.append(names[name]);
  return py::dict("time_ns"_a = moment.time_ns, "step"_a = step_or_none(moment.step),
                  "name"_a = names[moment.name], "attributes"_a = to_dict(moment.attributes, names),
                  "open_spans"_a = open_spans);
}

py::dict to_dict(const spans::Metrics& metrics, const Names& names) {
  py::list series;
  for (const spans::Series& each : metrics.series) {
    const py::bytes stretches(reinterpret_cast<const char*>(each.stretches.data()),
                              each.stretches.size() * sizeof(spans::Stretch));
    spans::Stretch whole = each.stretches.front();
    for (const spans::Stretch& later : std::span(each.stretches).subspan(1)) whole.extend(later);
    const py::bytes packed_whole(reinterpret_cast<const char*>(&whole), sizeof whole);
    series.append(py::make_tuple(names[each.key], each.inferred, stretches, packed_whole,
                                 each.first, each.last, each.first_nonfinite_step, each.streak,
                                 each.streak_step, each.streak_ns));
  }
  return py::dict("series"_a = series, "omitted"_a = metrics.omitted,
                  "layout"_a = to_dict(metrics.layout, names),
                  "training_ns"_a = metrics.training_ns);
}

py::dict losses_of(const spans::Summary& summary) {
  const spans::Pass<spans::Summary>& pass = summary.pass();
  const journal::Reader& reader = pass.reader();
  py::dict losses("missing"_a = reader.missing_events(), "trimmed"_a = reader.trimmed_events(),
                  "skipped_bytes"_a = summary.skipped_bytes(),
                  "unpaired"_a = pass.pairer().unpaired_ends(),
                  "out_of_order"_a = pass.pairer().backward_spans());
  for (size_t i = 0; i < kLossCount; ++i) losses[py::str(kLossNames[i])] = reader.state().losses[i];
  return losses;
}

py::dict snapshot(const spans::Summary& summary) {
  const journal::Reader& reader = summary.pass().reader();
  const Names& names = reader.names();
  py::dict totals;
  py::dict single_events;
  py::dict not_ok;
  for (NameId name = 0; name < summary.totals().size(); ++name) {
    const auto& [ok, by_status, singles, not_ok_ns] = summary.totals()[name];
    if (not_ok_ns > 0) not_ok[py::str(names[name])] = not_ok_ns;
    if (singles > 0) single_events[py::str(names[name])] = singles;
    if (by_status == decltype(by_status){}) continue;
    totals[py::str(names[name])] = py::make_tuple(by_status, spans::Durations(ok));
  }
  py::list exceptions;
  for (const spans::Moment& moment : summary.exceptions())
    exceptions.append(to_dict(moment, names));
  py::list stacks;
  for (const spans::Moment& moment : summary.stacks()) stacks.append(to_dict(moment, names));
  py::object folded = py::none();
  if (const auto& extent = summary.folded()) {
    folded =
        py::dict("events"_a = extent->end - extent->first, "from_ns"_a = extent->from_ns,
                 "until_ns"_a = extent->until_ns, "from_step"_a = step_or_none(extent->from_step),
                 "until_step"_a = step_or_none(extent->until_step));
  }
  py::dict device_time;
  for (size_t i = 0; summary.device_steps() > 0 && i < spans::kDevicePhases.size(); ++i) {
    device_time[py::str(spans::kDevicePhases[i].key)] = summary.device_time()[i];
  }
  const journal::State& state = reader.state();
  return py::dict(
      "folded"_a = folded, "device_steps"_a = summary.device_steps(), "device_time"_a = device_time,
      "process"_a = reader.process(), "about"_a = reader.about(), "rank"_a = state.rank,
      "child"_a = (state.flags & kChild) != 0, "steps_given"_a = (state.flags & kStepsGiven) != 0,
      "cursor"_a = reader.cursor(), "last_ns"_a = summary.last_ns(),
      "latest_step"_a = step_or_none(summary.latest_step()),
      "first_global_step"_a = summary.first_global_step(),
      "next_global_step"_a = summary.next_global_step(),
      "latest_batch_ns"_a = summary.latest_batch_ns(),
      "first_step"_a = step_or_none(summary.first_step()), "first_ns"_a = summary.first_ns(),
      "alive_ns"_a = state.written_ns, "skew_ms"_a = state.skew_ms, "events"_a = reader.events(),
      "trailing_bytes"_a = reader.trailing_bytes(), "losses"_a = losses_of(summary),
      "spans"_a = totals, "not_ok_ns"_a = not_ok, "single_events"_a = single_events,
      "exceptions"_a = exceptions, "metrics"_a = to_dict(summary.metrics(), names),
      "stacks"_a = stacks, "ended"_a = summary.pass().ended(),
      "last"_a = to_dict(summary.last(), names));
}

py::tuple read_table(const py::str& run_path, const std::string& stream) {
  const std::string path = path_of(run_path);
  const auto table = without_gil([&] { return std::make_unique<spans::Table>(path, stream); });
  py::list names;
  for (NameId id = 0; id < table->pass().names().end(); ++id)
    names.append(table->pass().names()[id]);
  const auto& rows = table->rows();
  return py::make_tuple(
      py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(rows[0])), names);
}

void bind_timeline(py::module_& module) {
  using spans::Tally;
  using spans::Timeline;
  py::class_<Tally>(module, "Tally", py::module_local(), py::is_final())
      .def_readonly("time_ns", &Tally::time_ns)
      .def_readonly("checkpoint", &Tally::checkpoint)
      .def_readonly("validation", &Tally::validation)
      .def_readonly("input", &Tally::input)
      .def_readonly("productive", &Tally::productive);
  py::class_<Timeline::FirstBatch>(module, "FirstBatch", py::module_local(), py::is_final())
      .def_readonly("start_ns", &Timeline::FirstBatch::start_ns)
      .def_readonly("extra_batches", &Timeline::FirstBatch::extra_batches)
      .def_readonly("duration", &Timeline::FirstBatch::duration)
      .def_readonly("productive", &Timeline::FirstBatch::productive);
  py::class_<Timeline>(module, "Timeline", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream, int64_t until_ns,
                       int64_t done_before) {
        return std::make_unique<Timeline>(path_of(run_path), stream, until_ns, done_before);
      }))
      .def("update",
           [](Timeline& self, uint64_t cursor) { without_gil([&] { self.update(cursor); }); })
      .def("count_steps_from",
           [](const Timeline& self, int64_t step) { return self.steps().count_from(step); })
      .def_property_readonly("highest_step",
                             [](const Timeline& self) { return self.steps().highest(); })
      .def_property_readonly("cursor", &Timeline::cursor)
      .def_property_readonly("exact", &Timeline::exact)
      .def_property_readonly("first_batch", &Timeline::first_batch)
      .def_property_readonly("redone", &Timeline::redone)
      .def_property_readonly("completed", &Timeline::completed)
      .def_property_readonly("latest", &Timeline::latest)
      .def_property_readonly("batches", &Timeline::batches);
}

}  // namespace

void bind_readers(py::module_& module) {
  bind_timeline(module);
  module.def("list_streams", [](const py::str& run_path) {
    return without_gil([path = path_of(run_path)] { return journal::list_streams(path); });
  });
  module.def("read_table", read_table);

  using spans::Durations;
  py::class_<Durations>(module, "Durations", py::module_local(), py::is_final())
      .def(py::init())
      .def("merge", &Durations::merge)
      .def("count_up_to", &Durations::count_up_to)
      .def("quantile",
           [](const Durations& self, double q) {
             return self.count() == 0 ? std::nullopt : std::optional(self.quantile(q));
           })
      .def_property_readonly("count", &Durations::count)
      .def_property_readonly("total", &Durations::total);

  py::class_<spans::Summary>(module, "Summary", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream) {
        return std::make_unique<spans::Summary>(path_of(run_path), stream);
      }))
      .def(
          "update",
          [](spans::Summary& self, uint64_t enough_bytes) {
            return without_gil([&] { return self.update(enough_bytes); });
          },
          "enough_bytes"_a = UINT64_MAX)
      .def_property_readonly(
          "bytes_read",
          [](const spans::Summary& self) { return self.pass().reader().bytes_read(); })
      .def("snapshot", snapshot);

  py::class_<otlp::Feed>(module, "OtlpFeed", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream,
                       const std::string& signal, uint64_t cursor) {
        if (signal != "logs" && signal != "traces") throw py::value_error("no such signal");
        return std::make_unique<otlp::Feed>(
            path_of(run_path), stream,
            signal == "logs" ? otlp::Signal::kLogs : otlp::Signal::kTraces, cursor);
      }))
      .def("next",
           [](otlp::Feed& self) -> py::object {
             const auto request = without_gil([&] { return self.next(); });
             if (!request) return py::none();
             return py::make_tuple(py::bytes(request->bytes), request->items, request->cursor);
           })
      .def("take_skipped", &otlp::Feed::take_skipped)
      .def_property_readonly("caught_up", &otlp::Feed::caught_up)
      .def_property_readonly("ended", &otlp::Feed::ended);

  py::class_<lines::Feed>(module, "LineFeed", py::module_local(), py::is_final())
      .def(py::init([](const py::str& run_path, const std::string& stream) {
        return std::make_unique<lines::Feed>(path_of(run_path), stream);
      }))
      .def("next",
           [](lines::Feed& self) -> py::object {
             const std::string_view lines = without_gil([&] { return self.next(); });
             if (lines.empty()) return py::none();
             return py::bytes(lines.data(), lines.size());
           })
      .def_property_readonly("cursor", &lines::Feed::cursor)
      .def_property_readonly("ended", &lines::Feed::ended);
}

}  // namespace stepring::bindings
