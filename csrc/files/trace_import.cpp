#include "files/trace_import.h"

#include <charconv>

#include "files/trace_names.h"
#include "journal/appender.h"

namespace stepring::files {
namespace {

constexpr std::string_view kBackgroundSpan = kBuiltInNames[name::kCheckpointAsync];

bool is_bookkeeping(std::string_view key) {
  using namespace trace;
  return key == "hhash" || key == "p_idx" || key == "level" || key == "hostname" || key == kStep ||
         key == kStatus || key == kTask || key == kProcess;
}

const trace::CurrentName* current_name(std::string_view category, std::string_view name) {
  const auto lower_is = [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a + 32 : a) == b; };
  for (const trace::CurrentName& each : trace::kCurrentNames) {
    if (each.name == name && std::equal(category.begin(), category.end(), each.category.begin(),
                                        each.category.end(), lower_is)) {
      return &each;
    }
  }
  return nullptr;
}

uint32_t bit_of(std::string_view ours) {
  const trace::CurrentName* const found = trace::current_name_of(ours);
  return found == nullptr ? 0 : 1u << found->ours;
}

// A trace's steps restart each epoch, and inner spans give any epoch. Batches are counted.
void rename_steps_and_epochs(Slice& span) {
  const auto rename = [&](std::string_view from, std::string_view to) {
    std::optional<Value> value = span.attributes.take(from);
    if (!value) return;
    const std::string_view text = value->text;
    if (!text.empty() && text.size() < 19 && text.find_first_not_of("0123456789") == text.npos) {
      value = Value::of_integer(0);
      std::from_chars(text.data(), text.data() + text.size(), value->integer);
    }
    span.attributes.set(to, *value);
  };
  rename("step", "dftracer.step");
  rename("epoch", span.name == "EPOCH" ? "epoch" : "dftracer.epoch");
}

Event boundary(int64_t time_ns, std::string_view name, Track track, uint64_t lane) {
  Event event;
  event.time_ns = time_ns;
  event.track = track ^ lane << 48;
  event.span_id = name == kBackgroundSpan ? track : 0;
  return event;
}

// Text or an integer, of at most TraceWords::kMaxName bytes.
bool is_plain_name(const Value* value) {
  return value != nullptr && value->text.size() <= TraceWords::kMaxName &&
         (value->type == Value::kText || value->type == Value::kInteger ||
          value->type == Value::kDigits);
}

// False if one of the `args` that our exports add is not as they write it.
bool read_our_args(Slice& slice) {
  for (const auto& [key, value] : slice.attributes) {
    if (!key.starts_with("stepring.")) continue;
    const bool is_count = value.type == Value::kInteger && value.integer >= 0;
    if (key == trace::kStep) {
      if (!is_count || value.integer > kMaxStep) return false;
      slice.step = value.integer;
    } else if (key == trace::kTask) {
      if (!is_count || value.integer > UINT32_MAX) return false;
      slice.track |= static_cast<Track>(value.integer) << 32;
    } else if (key == trace::kStatus && slice.is_span()) {
      const std::optional<Outcome> outcome = outcome_named(value.text);
      if (!outcome) return false;
      slice.outcome = *outcome;
    }
  }
  return true;
}

void begin_key(std::string& key, uint64_t pid) {
  key.assign(reinterpret_cast<const char*>(&pid), sizeof pid);
}

}  // namespace

std::string_view meaning_of(const Slice& slice) {
  for (const trace::OlderName& each : trace::kOlderNames) {
    if (each.name == slice.name && slice.attributes.find(trace::kCategory)) {
      return kBuiltInNames[each.ours];
    }
  }
  return slice.name;
}

void TraceWords::name_file(std::string_view hash, std::string_view name) {
  const auto [place, is_new] = files_.try_emplace(std::string(hash));
  place->second = name;
  hash_ = hash;
  file_ = &place->second;
  if (is_new) oldest_first_.push_back(&place->first);
  if (files_.size() > kMaxFiles) {
    files_.erase(files_.find(*oldest_first_.front()));
    oldest_first_.pop_front();
  }
}

void TraceWords::translate(Slice& slice, std::string_view category) {
  Fields& attributes = slice.attributes;
  attributes.remove_if([](const Field& each) {
    return each.value.type == Value::kNull || is_bookkeeping(each.key);
  });
  const trace::CurrentName* const current =
      slice.is_span() ? current_name(category, slice.name) : nullptr;
  if (category == "dftracer" && (slice.name == "start" || slice.name == "end")) {
    slice.name = slice.name == "start" ? "PROCESS_START" : "PROCESS_END";
    slice.outcome = Outcome::kSingle;
    slice.end_ns = slice.start_ns;
  } else if (current != nullptr) {
    slice.name = kBuiltInNames[current->ours];
  } else if (category != "stepring") {
    attributes.set(trace::kCategory, Value::of_text(category));
    // Its START and END would be those of the process.
    if (slice.name == "PROCESS") slice.name = name_.assign(category).append(".PROCESS");
  }
  if (const Value* const hash = attributes.find("fhash")) {
    Value::Spare spare;
    if (const std::string_view text = hash->as_text(spare); text != hash_) {
      const auto found = files_.find(hash_ = text);
      file_ = found == files_.end() ? nullptr : &found->second;
    }
    if (file_ != nullptr) {
      attributes.take("fhash");
      attributes.set("file", Value::of_text(*file_));
    }
  }
}

void TraceSpans::note(const Slice& slice) {
  constexpr uint32_t kOfATrainer = 1u << name::kBatch | 1u << name::kEpoch | 1u << name::kTraining;
  // A time of 0 is more likely one that was not set than the first.
  first_ns_ = first_ns_.value_or(0) == 0 ? slice.start_ns : std::min(slice.start_ns, *first_ns_);
  const uint32_t own = bit_of(slice.name);
  const uint32_t meaning = own != 0 ? own : bit_of(meaning_of(slice));
  meanings_ |= meaning;
  if (!slice.is_span()) return;
  trains |= (meaning & kOfATrainer) != 0;
  current_ |= own;
}

bool TraceSpans::has(std::string_view meaning) const { return (meanings_ & bit_of(meaning)) != 0; }

void TraceSpans::write(journal::Appender& appender, Slice& slice) {
  write_ends(appender, slice.start_ns);
  if (!slice.is_span()) {
    Event event = boundary(slice.start_ns, {}, slice.track, 0);
    event.step = slice.step;
    return append_event(appender, slice.name, event, slice.attributes);
  }
  const std::string_view ours = meaning_of(slice);
  if (ours != slice.name && (current_ & bit_of(ours)) == 0 && !nester_.is_inside(slice, ours)) {
    slice.attributes.take(trace::kCategory);
    slice.name = ours;
  }
  if (!exported) rename_steps_and_epochs(slice);
  if (slice.name == kBackgroundSpan) {  // it nests in nothing, and nothing in it
    slice.track = ++background_ << 32 | static_cast<uint32_t>(slice.track);
  }
  Event event = boundary(slice.start_ns, slice.name, slice.track, nester_.open(slice));
  event.step = slice.step;
  append_event(appender, name_.assign(slice.name).append("_START"), event, slice.attributes);
}

void TraceSpans::write_ends(journal::Appender& appender, int64_t until_ns) {
  nester_.close(until_ns, [&](const Nester::Open& span) {
    // The end of the process aborts it again, and a fault then says where it happened.
    const bool at_the_end = end_ns && span.end_ns >= *end_ns;
    if (span.outcome == Outcome::kOpen || (span.outcome == Outcome::kAborted && at_the_end)) return;
    Event event = boundary(span.end_ns, span.name, span.track, span.lane);
    event.status = static_cast<Status>(span.outcome);
    append_event(appender, name_.assign(span.name).append("_END"), event, {});
  });
}

void TraceImport::add(uint32_t process, Slice& slice, std::string_view id) {
  slice.attributes.take("");
  first_ns_ = std::min(first_ns_, slice.start_ns);
  last_ns_ = std::max(last_ns_, slice.end_ns);
  sorter_.add(slice.key(process, sorter_), slice.pack(packed_, id));
}

void TraceImport::follow(std::string_view host, uint64_t pid, uint32_t process,
                         std::shared_ptr<TraceSpans> spans) {
  begin_key(key_, pid);
  followed_[key_ += host] = {process, std::move(spans)};
}

void TraceImport::follow_none() {
  followed_.clear();
  latest_.followed = nullptr;
}

const TraceImport::Followed* TraceImport::process_of(const TraceLine& line) {
  const Value* const hash = line.slice.attributes.find("hhash");
  const Value* const host = hash != nullptr ? hash : line.slice.attributes.find("hostname");
  const Value given = host != nullptr ? *host : Value::of_text("");
  const bool hashed = hash != nullptr;
  if (latest_.followed != nullptr && latest_.pid == line.pid && latest_.hashed == hashed &&
      latest_.type == given.type && latest_.integer == given.integer &&
      latest_.text == given.text) {
    return latest_.followed;
  }
  if (!is_plain_name(&given)) return nullptr;
  begin_key(key_, line.pid);
  const auto found =
      followed_.find(key_.append(hashed ? "hash:" : "name:") += given.as_text(spare_));
  if (found == followed_.end()) return nullptr;
  latest_ = {&found->second, line.pid, hashed, given.type, given.integer, std::string(given.text)};
  return latest_.followed;
}

bool TraceImport::take_file(const TraceLine& line) {
  const Value* const name = line.slice.attributes.find("name");
  const Value* const hash = line.slice.attributes.find("value");
  if (!is_plain_name(hash) || !is_plain_name(name) || name->text.empty()) return false;
  words_->name_file(hash->as_text(spare_), name->text);
  return true;
}

bool TraceImport::take(TraceLine& line) {
  const Followed* const followed = process_of(line);
  Slice& slice = line.slice;
  if (followed == nullptr) return false;
  if (line.is_metadata) return slice.name == "FH" && take_file(line);
  if (!read_our_args(slice)) return false;
  words_->translate(slice, line.category);
  for (const NameId mark : {name::kProcessStart, name::kProcessEnd, name::kProcessLost}) {
    if (slice.name == kBuiltInNames[mark]) return false;
  }
  followed->spans->note(slice);
  add(followed->process, slice, line.id);
  return true;
}

int64_t TraceImport::middle_ns(const std::vector<int64_t>& marks) {
  if (sorter_.count() == 0) return 0;
  int64_t least = first_ns_, most = last_ns_;
  for (const int64_t mark : marks) {
    least = std::min(least, mark);
    most = std::max(most, mark);
  }
  return most - least <= kYearNs ? first_ns_ : sorter_.median_ns();
}

uint64_t TraceImport::write(uint32_t process, TraceSpans& spans, int64_t middle_ns,
                            const Output& output) {
  Sorter::Cursor& each = cursor_ ? *cursor_ : cursor_.emplace(sorter_);
  uint64_t doubled = 0;
  Slice slice;
  for (Doubles doubles; each.is_at(process); each.next()) {
    slice.unpack(each);
    if (doubles.is_repeat(slice.start_ns, slice.end_ns, each.record())) {
      ++doubled;
    } else if (slice.start_ns < middle_ns - kYearNs || slice.end_ns > middle_ns + kYearNs) {
      output.on_misdated(slice);
    } else {
      if (output.appender.cursor() == 0) output.begin(slice.start_ns);
      spans.write(output.appender, slice);
    }
  }
  return doubled;
}

}  // namespace stepring::files
