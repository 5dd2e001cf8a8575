#include "core.h"
#include "lines/feed.h"
#include "otlp/feed.h"
#include "records.h"
#include "spans/summary.h"
#include "spans/table.h"
#include "spans/timeline.h"

namespace stepring::bindings {
namespace {

using namespace nb::literals;

nb::object step_or_none(int64_t step) {
  return step == kNoStep ? nb::object(nb::none()) : nb::cast(step);
}

nb::dict to_dict(std::string_view attributes, const Names& names) {
  nb::dict result;
  for_each_attribute(attributes, [&](const Attribute& attribute) {
    result[to_str(names[attribute.key])] =
        attribute.type == Type::kText      ? nb::cast(attribute.text)
        : attribute.type == Type::kInteger ? nb::cast(attribute.integer)
        : attribute.type == Type::kFloat   ? nb::cast(attribute.real)
                                           : nb::cast(attribute.type == Type::kTrue);
  });
  return result;
}

nb::dict to_dict(const spans::Moment& moment, const Names& names) {
  nb::list open_spans;
  for (const NameId name : moment.open_spans) open_spans.append(names[name]);
  return record({"time_ns"_key = moment.time_ns, "step"_key = step_or_none(moment.step),
                 "name"_key = names[moment.name],
                 "attributes"_key = to_dict(moment.attributes, names),
                 "open_spans"_key = open_spans});
}

nb::dict to_dict(const spans::Metrics& metrics, const Names& names) {
  nb::list series;
  for (const spans::Series& each : metrics.series) {
    spans::Stretch whole = each.stretches.front();
    for (const spans::Stretch& later : std::span(each.stretches).subspan(1)) whole.extend(later);
    series.append(nb::make_tuple(names[each.key], each.inferred, to_bytes(each.stretches),
                                 nb::bytes(&whole, sizeof whole), each.first, each.last,
                                 each.first_nonfinite_step, each.streak, each.streak_step,
                                 each.streak_ns));
  }
  return record({"series"_key = series, "omitted"_key = metrics.omitted,
                 "layout"_key = to_dict(metrics.layout, names),
                 "training_ns"_key = metrics.training_ns});
}

nb::dict losses_of(const spans::Summary& summary) {
  const spans::Pass<spans::Summary>& pass = summary.pass();
  const journal::Reader& reader = pass.reader();
  nb::dict losses =
      record({"missing"_key = reader.missing_events(), "trimmed"_key = reader.trimmed_events(),
              "skipped_bytes"_key = summary.skipped_bytes(),
              "unpaired"_key = pass.pairer().unpaired_ends(),
              "out_of_order"_key = pass.pairer().backward_spans()});
  for (size_t i = 0; i < kLossCount; ++i)
    losses[shared_text(kLossNames[i])] = reader.state().losses[i];
  return losses;
}

nb::dict snapshot(const spans::Summary& summary) {
  const WithoutCollections paused;
  const journal::Reader& reader = summary.pass().reader();
  const Names& names = reader.names();
  nb::dict totals;
  nb::dict single_events;
  nb::dict not_ok;
  for (NameId name = 0; name < summary.totals().size(); ++name) {
    const auto& [ok, by_status, singles, not_ok_ns] = summary.totals()[name];
    if (not_ok_ns > 0) not_ok[to_str(names[name])] = not_ok_ns;
    if (singles > 0) single_events[shared_text(names[name])] = singles;
    if (by_status == decltype(by_status){}) continue;
    totals[shared_text(names[name])] = nb::make_tuple(by_status, spans::Durations(ok));
  }
  nb::list exceptions;
  for (const spans::Moment& moment : summary.exceptions())
    exceptions.append(to_dict(moment, names));
  nb::list stacks;
  for (const spans::Moment& moment : summary.stacks()) stacks.append(to_dict(moment, names));
  nb::object folded = nb::none();
  if (const auto& extent = summary.folded()) {
    folded = record({"events"_key = extent->end - extent->first, "from_ns"_key = extent->from_ns,
                     "until_ns"_key = extent->until_ns,
                     "from_step"_key = step_or_none(extent->from_step),
                     "until_step"_key = step_or_none(extent->until_step)});
  }
  nb::dict device_time;
  for (size_t i = 0; summary.device_steps() > 0 && i < spans::kDevicePhases.size(); ++i) {
    device_time[to_str(spans::kDevicePhases[i].key)] = summary.device_time()[i];
  }
  nb::dict about;
  for (const auto& [key, text] : reader.about()) about[shared_text(key)] = text;
  const journal::State& state = reader.state();
  return record({"folded"_key = folded,
                 "device_steps"_key = summary.device_steps(),
                 "device_time"_key = device_time,
                 "process"_key = reader.process(),
                 "about"_key = about,
                 "rank"_key = state.rank,
                 "child"_key = (state.flags & kChild) != 0,
                 "steps_given"_key = (state.flags & kStepsGiven) != 0,
                 "cursor"_key = reader.cursor(),
                 "last_ns"_key = summary.last_ns(),
                 "latest_step"_key = step_or_none(summary.latest_step()),
                 "first_global_step"_key = summary.first_global_step(),
                 "next_global_step"_key = summary.next_global_step(),
                 "latest_batch_ns"_key = summary.latest_batch_ns(),
                 "first_step"_key = step_or_none(summary.first_step()),
                 "first_ns"_key = summary.first_ns(),
                 "alive_ns"_key = state.written_ns,
                 "skew_ms"_key = state.skew_ms,
                 "events"_key = reader.events(),
                 "trailing_bytes"_key = reader.trailing_bytes(),
                 "losses"_key = losses_of(summary),
                 "spans"_key = totals,
                 "not_ok_ns"_key = not_ok,
                 "single_events"_key = single_events,
                 "exceptions"_key = exceptions,
                 "metrics"_key = to_dict(summary.metrics(), names),
                 "stacks"_key = stacks,
                 "ended"_key = summary.pass().ended(),
                 "last"_key = to_dict(summary.last(), names)});
}

// One call for many, since each return to Python may have to wait for the GIL.
std::pair<std::vector<bool>, size_t> update_summaries(const std::vector<spans::Summary*>& summaries,
                                                      uint64_t enough_bytes) {
  return without_gil([&] {
    std::vector<bool> changed;
    for (spans::Summary* const each : summaries) {
      const uint64_t before = each->pass().reader().bytes_read();
      changed.push_back(each->update(enough_bytes));
      const uint64_t read = each->pass().reader().bytes_read() - before;
      if (read >= enough_bytes) return std::pair(changed, changed.size() - 1);
      enough_bytes -= read;
    }
    return std::pair(changed, changed.size());
  });
}

nb::tuple sum_up_durations(const std::vector<const spans::Durations*>& parts) {
  spans::Durations all;
  for (const spans::Durations* const each : parts) all.merge(*each);
  if (all.count() == 0) return nb::make_tuple(0, 0, nb::none(), nb::none());
  const auto [p50, p99] = all.quantiles<2>({0.5, 0.99});
  return nb::make_tuple(all.count(), all.total(), p50, p99);
}

nb::tuple read_table(const nb::str& run_path, const std::string& stream) {
  const std::string path = path_of(run_path);
  const auto table = without_gil([&] { return std::make_unique<spans::Table>(path, stream); });
  nb::list names;
  for (NameId id = 0; id < table->pass().names().end(); ++id)
    names.append(table->pass().names()[id]);
  return nb::make_tuple(to_bytes(table->rows()), names);
}

void bind_timeline(nb::module_& module) {
  using spans::Tally;
  using spans::Timeline;
  nb::class_<Tally>(module, "Tally", nb::is_final())
      .def_ro("time_ns", &Tally::time_ns)
      .def_ro("checkpoint", &Tally::checkpoint)
      .def_ro("validation", &Tally::validation)
      .def_ro("input", &Tally::input)
      .def_ro("productive", &Tally::productive);
  nb::class_<Timeline::FirstBatch>(module, "FirstBatch", nb::is_final())
      .def_ro("start_ns", &Timeline::FirstBatch::start_ns)
      .def_ro("extra_batches", &Timeline::FirstBatch::extra_batches)
      .def_ro("duration", &Timeline::FirstBatch::duration)
      .def_ro("productive", &Timeline::FirstBatch::productive);
  nb::class_<Timeline>(module, "Timeline", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream, int64_t until_ns,
                       int64_t done_before) {
        return std::make_unique<Timeline>(path_of(run_path), stream, until_ns, done_before);
      }))
      .def("update",
           [](Timeline& self, uint64_t cursor) { without_gil([&] { self.update(cursor); }); })
      .def("count_steps_from",
           [](const Timeline& self, int64_t step) { return self.steps().count_from(step); })
      .def_prop_ro("highest_step", [](const Timeline& self) { return self.steps().highest(); })
      .def_prop_ro("cursor", &Timeline::cursor)
      .def_prop_ro("exact", &Timeline::exact)
      .def_prop_ro("first_batch", &Timeline::first_batch)
      .def_prop_ro("redone", &Timeline::redone)
      .def_prop_ro("completed", &Timeline::completed)
      .def_prop_ro("latest", &Timeline::latest)
      .def_prop_ro("batches", &Timeline::batches);
}

}  // namespace

void bind_readers(nb::module_& module) {
  bind_timeline(module);
  module.def("list_streams", [](const nb::str& run_path) {
    return without_gil([path = path_of(run_path)] { return journal::list_streams(path); });
  });
  module.def("read_table", read_table);

  using spans::Durations;
  nb::class_<Durations>(module, "Durations", nb::is_final())
      .def(nb::init<>())
      .def("merge", &Durations::merge)
      .def("counts_up_to",
           [](const Durations& self, std::vector<uint64_t> bounds) {
             for (uint64_t& each : bounds) each = self.count_up_to(each);
             return bounds;
           })
      .def("quantile",
           [](const Durations& self, double q) {
             return self.count() == 0 ? std::nullopt : std::optional(self.quantile(q));
           })
      .def_prop_ro("count", &Durations::count)
      .def_prop_ro("total", &Durations::total);
  module.def("sum_up_durations", sum_up_durations);

  nb::class_<spans::Summary>(module, "Summary", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream) {
        return std::make_unique<spans::Summary>(path_of(run_path), stream);
      }))
      .def(
          "update",
          [](spans::Summary& self, uint64_t enough_bytes) {
            return without_gil([&] { return self.update(enough_bytes); });
          },
          "enough_bytes"_a = UINT64_MAX)
      .def_prop_ro("bytes_read",
                   [](const spans::Summary& self) { return self.pass().reader().bytes_read(); })
      .def("snapshot", snapshot);
  module.def("update_summaries", update_summaries);

  nb::class_<otlp::Feed>(module, "OtlpFeed", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream,
                       const std::string& signal, uint64_t cursor) {
        if (signal != "logs" && signal != "traces") throw nb::value_error("no such signal");
        return std::make_unique<otlp::Feed>(
            path_of(run_path), stream,
            signal == "logs" ? otlp::Signal::kLogs : otlp::Signal::kTraces, cursor);
      }))
      .def("next",
           [](otlp::Feed& self) -> nb::object {
             const auto request = without_gil([&] { return self.next(); });
             if (!request) return nb::none();
             return nb::make_tuple(to_bytes(request->bytes), request->items, request->cursor);
           })
      .def("take_skipped", &otlp::Feed::take_skipped)
      .def_prop_ro("caught_up", &otlp::Feed::caught_up)
      .def_prop_ro("ended", &otlp::Feed::ended);

  nb::class_<lines::Feed>(module, "LineFeed", nb::is_final())
      .def(nb::new_([](const nb::str& run_path, const std::string& stream) {
        return std::make_unique<lines::Feed>(path_of(run_path), stream);
      }))
      .def("next",
           [](lines::Feed& self) -> nb::object {
             const std::string_view lines = without_gil([&] { return self.next(); });
             if (lines.empty()) return nb::none();
             return to_bytes(lines);
           })
      .def_prop_ro("cursor", &lines::Feed::cursor)
      .def_prop_ro("ended", &lines::Feed::ended);
}

}  // namespace stepring::bindings
