#include "files/event_import.h"

#include "journal/appender.h"
#include "samples/origin.h"

namespace stepring::files {
namespace {

void describe_in(About& about, const Fields& fields) {
  for (const auto& [key, value] : fields) about[std::string(key)] = value.text;
}

// Takes the lines of one source in order.
class SourceWriter {
 public:
  SourceWriter(const EventImport::Source& source, const EventImport::Output& output)
      : source_(source), output_(output) {}

  void add(EventLine& line) {
    if (source_.samples) mend_samples(line);
    write(line);
  }

  void commit() {
    if (appender_ != nullptr) appender_->commit(0);
  }

 private:
  // Readers pass over a value whose metric is not defined, and take any text for a label.
  void mend_samples(EventLine& line) {
    if (line.name == samples::kDefinition) {
      Value::Spare spare;
      if (const Value* name = line.attributes.find("name")) defined_.emplace(name->as_text(spare));
      return;
    }
    Fields spelled_out;
    line.attributes.remove_if([&](const Field& field) {
      const auto& [name, value] = field;
      const bool defined = defined_.contains(name);
      if (value.is_number() && !defined) define(name, line);
      if (value.type != Value::kText || !defined) return false;
      // Text such as "n/a" is a gap.
      if (const auto number = output_.number_in(value.text)) {
        spelled_out.add(name, Value::of_float(*number));
      }
      return true;
    });
    for (const auto& [name, value] : spelled_out) line.attributes.add(name, value);
  }

  void define(std::string_view metric, const EventLine& first_use) {
    defined_.emplace(metric);
    const auto [unit, kind] = output_.unit_and_kind(metric);
    EventLine line;
    line.event = first_use.event;
    line.name = samples::kDefinition;
    line.rank = first_use.rank;
    line.about = first_use.about;
    line.state = first_use.state;
    line.attributes.add("name", Value::of_text(metric));
    line.attributes.add("unit", Value::of_text(unit));
    line.attributes.add("kind", Value::of_text(kind));
    write(line);
  }

  void write(const EventLine& line) {
    if (appender_ == nullptr || (!source_.name && line.name == "PROCESS_START")) {
      commit();
      About about = source_.about;
      describe_in(about, line.about);
      appender_ = &output_.open(source_, written_, about);
    }
    ++written_;
    describe(line);
    appender_->skip_to(appender_->cursor() + line.missing_before);
    Event event = line.event;
    // With neither threads nor ids, the order of the lines is all that shows their nesting.
    if (event.track == 0 && !source_.has_span_ids && !source_.samples) event.track = 1;
    if (source_.samples && line.name != samples::kDefinition) event.kind = Kind::kSample;
    append_event(*appender_, line.name, event, line.attributes);
  }

  void describe(const EventLine& line) {
    appender_->state().rank = line.rank;
    if (!line.state.empty()) {
      const auto says = [&](std::string_view key) {
        const Value* const value = line.state.find(key);
        return value != nullptr && value->integer != 0;
      };
      appender_->set_flag(kChild, says("child"));
      appender_->set_flag(kStepsGiven, says("steps_given"));
      for (const auto& [kind, count] : line.state) {
        appender_->raise_loss(kind, static_cast<uint64_t>(count.integer));
      }
    } else if (source_.exports == 0 && line.event.step != kNoStep && line.name == "BATCH_START") {
      appender_->set_flag(kStepsGiven, true);
    }
  }

  const EventImport::Source& source_;
  const EventImport::Output& output_;
  journal::Appender* appender_ = nullptr;
  uint64_t written_ = 0;
  std::set<std::string, std::less<>> defined_;
};

}  // namespace

std::string_view EventLine::pack(std::string& buffer) const {
  char* const start = room_in(buffer, 7 * kMaxVarint + name.size() + attributes.most_bytes() +
                                          about.most_bytes() + state.most_bytes());
  char* out = put_fixed(put_fixed(start, event.span_id), event.status);
  out = put_varint(put_varint(out, zigzag(event.step)), event.track);
  out = put_short(put_varint(put_varint(out, rank), missing_before), name);
  return {start, state.pack(about.pack(attributes.pack(out)))};
}

void EventLine::unpack(std::string_view packed) {
  ByteReader in(packed);
  event.span_id = in.fixed<uint64_t>();
  event.status = in.fixed<Status>();
  event.step = unzigzag(in.varint());
  event.track = in.varint();
  rank = static_cast<uint32_t>(in.varint());
  missing_before = in.varint();
  name = in.sized();
  for (Fields* fields : {&attributes, &about, &state}) fields->unpack(in);
}

void EventImport::add(EventLine& line, Place place) {
  const std::string_view outcome = kBuiltInNames[name::kOutcome];
  if (line.event.status == Status::kFailed && line.name == "PROCESS_END" &&
      !line.attributes.find(outcome)) {
    line.attributes.add(outcome, Value::of_text("failed"));
  }
  Source& source = source_of(line);
  const int64_t time_ns = source.latest_ns = line.event.time_ns;
  source.has_span_ids |= line.event.span_id != 0;
  describe_in(source.about, line.about);
  first_ns_ = std::min(first_ns_, time_ns);
  last_ns_ = std::max(last_ns_, time_ns);
  sorter_.add({source.number, time_ns, place.file, place.line}, line.pack(packed_));
}

EventImport::Source& EventImport::source_of(const EventLine& line) {
  // A key is a rank, whether they are samples and have a process, and that process.
  constexpr uint32_t kAnyRank = UINT32_MAX;
  key_.assign(sizeof(uint32_t), 0);
  key_ += static_cast<char>(line.sample | line.process.has_value() << 1);
  key_ += line.process.value_or("");
  const auto find = [&](uint32_t rank) {
    put_fixed(key_.data(), rank);
    return numbers_.find(key_);
  };
  // Our own names of processes are unique, and such a process's rank may have been corrected.
  const bool exported = line.process && !line.state.empty() && !line.about.empty();
  auto found = line.process ? find(kAnyRank) : numbers_.end();
  const bool ours = exported || found != numbers_.end();
  if (!ours) found = find(line.rank);
  if (found == numbers_.end()) {
    found = numbers_.emplace(key_, static_cast<uint32_t>(sources_.size())).first;
    sources_.push_back({found->second, std::optional<std::string>(line.process), line.sample});
  }
  Source& source = sources_[found->second];
  source.exports += exported;
  counts_.out_of_order += !ours && line.event.time_ns < source.latest_ns;
  return source;
}

void EventImport::leave_out_misdated(const std::function<void(Place)>& tell) {
  if (!times() || last_ns_ - first_ns_ <= kYearNs) return;
  const int64_t median_ns = first_ns_ = last_ns_ = sorter_.median_ns();
  Sorter far(tick_);
  for (Sorter::Cursor each(sorter_); !each.done(); each.next()) {
    const Sorter::Key& key = each.key();
    if (std::abs(key.time_ns - median_ns) > kYearNs) {
      far.add({0, 0, key.second, key.third}, {});
    } else {
      first_ns_ = std::min(first_ns_, key.time_ns);
      last_ns_ = std::max(last_ns_, key.time_ns);
    }
  }
  for (Sorter::Cursor each(far); !each.done(); each.next()) {
    tell({each.key().second, each.key().third});
  }
}

std::optional<std::pair<int64_t, int64_t>> EventImport::times() const {
  return sources_.empty() ? std::nullopt : std::optional(std::pair(first_ns_, last_ns_));
}

void EventImport::write(const Output& output) {
  Sorter::Cursor each(sorter_);
  EventLine line;
  for (const Source& source : sources_) {
    SourceWriter writer(source, output);
    for (Doubles doubles; each.is_at(source.number); each.next()) {
      const int64_t time_ns = line.event.time_ns = each.key().time_ns;
      if (time_ns < first_ns_ || time_ns > last_ns_) continue;
      line.unpack(each.record());
      // A recorder can truly give one single event twice in a tick of its clock.
      const bool may_repeat = source.exports == 1 && line.event.span_id == 0;
      if (!may_repeat && doubles.is_repeat(time_ns, time_ns, each.record())) {
        ++counts_.doubled;
      } else {
        ++(source.samples ? counts_.samples : counts_.events);
        writer.add(line);
      }
    }
    writer.commit();
  }
}

}  // namespace stepring::files
