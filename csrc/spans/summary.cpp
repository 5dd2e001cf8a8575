#include "spans/summary.h"

namespace stepring::spans {
namespace {

constexpr size_t kMaxOpenSpans = 64;
constexpr ptrdiff_t kLatestStacks = 8;

// No stall is in a checkpoint or validation, and a hang's stack is among the latest.
int64_t worth_of(const Moment& stack) {
  for (const NameId name : stack.open_spans) {
    if (name == name::kCheckpoint || name == name::kValidation) return 0;
  }
  return find_attribute(stack.attributes, name::kStillNs).value_or(Attribute{}).integer;
}

bool continues(std::string_view attributes) {
  return find_attribute(attributes, name::kContinues).has_value();
}

}  // namespace

Summary::Summary(const std::string& run_path, const std::string& stream)
    : pass_(run_path, stream, *this) {}

bool Summary::update(uint64_t enough_bytes) {
  const journal::Reader& reader = pass_.reader();
  const std::optional<uint64_t> segment = reader.segment();
  const uint64_t bytes = reader.bytes_read(), trailing = reader.trailing_bytes();
  const auto take_up = [&](const Totals& totals) { load_state(totals.summary, *this); };
  while (advance_over_folds(pass_, take_up) && reader.bytes_read() - bytes < enough_bytes) {
  }
  pass_.rest();
  // Also for one that was never overtaken. They are written a while after the segment that tells.
  const auto folded_end = [&] { return folded_ ? folded_->end : 0; };
  const uint64_t end = folded_end(), unreadable = unreadable_bytes_;
  if (end < reader.trimmed_before()) {
    if (const auto totals = read_totals(reader.path(), &unreadable_bytes_))
      folded_ = totals->extent;
  }
  return reader.bytes_read() != bytes || reader.trailing_bytes() != trailing ||
         reader.segment() != segment || folded_end() != end || unreadable_bytes_ != unreadable;
}

void Summary::read_through(uint64_t segment) {
  pass_.stop_after(segment);
  while (pass_.advance()) {
  }
}

void Summary::transfer(Archive& archive) {
  using enum journal::field::Summary;
  archive(kPass, pass_, kFirstNs, first_ns_, kLastNs, last_ns_, kFirstStep, first_step_);
  archive(kLatestStep, latest_step_, kLatestBatchNs, latest_batch_ns_, kTotals, totals_);
  archive(kExceptions, exceptions_, kEnd, end_, kPythonStacks, stacks_);
  archive(kDeviceSteps, device_steps_, kDeviceTime, device_time_);
  archive(kLatestCheckpointNs, latest_checkpoint_ns_, kFirstGlobalStep, first_global_step_);
  archive(kNextGlobalStep, next_global_step_);
  if (!metrics_.empty() || archive.loading()) archive(kMetrics, metrics_);
  const Names& names = pass_.names();
  for (const Series& each : metrics_.series) archive.require(names.knows(each.key));
  archive.require(valid_attributes(metrics_.layout, names));
  const auto check = [&](const Moment& moment) {
    archive.require(names.knows(moment.name) && valid_attributes(moment.attributes, names));
    for (const NameId name : moment.open_spans) archive.require(names.knows(name));
  };
  std::ranges::for_each(exceptions_, check);
  std::ranges::for_each(stacks_, check);
  if (end_) check(*end_);
  archive.require(totals_.size() <= names.end());
}

[[gnu::always_inline]] inline NameTotals& Summary::totals_of(NameId name) {
  if (name >= totals_.size()) [[unlikely]] {
    totals_.resize(name + 1);
  }
  return totals_[name];
}

void Summary::keep_stack(const Event& event) {
  if (!find_attribute(event.attributes, name::kStillNs)) return;  // a sample
  if (stacks_.size() >= kMaxStacks) {
    stacks_.erase(
        std::ranges::min_element(stacks_.begin(), stacks_.end() - kLatestStacks, {}, worth_of));
  }
  stacks_.push_back(moment(event, event.track & UINT32_MAX, UINT32_MAX));
}

void Summary::note_global_step(std::string_view attributes) {
  const auto given = find_attribute(attributes, name::kGlobalStep);
  if (!given || given->type != Type::kInteger) return;
  next_global_step_ = given->integer;
  if (!first_global_step_) first_global_step_ = given->integer;
}

[[gnu::always_inline]] inline void Summary::on_event(const Event& event, const Span* span) {
  if (is_stack(event) && first_ns_) [[unlikely]] {
    return keep_stack(event);
  }
  if (!first_ns_ || event.time_ns < *first_ns_) first_ns_ = event.time_ns;
  last_ns_ = std::max(last_ns_, event.time_ns);
  if (event.kind != Kind::kInstant) {
    if (event.kind == Kind::kStart && event.name == name::kBatch && event.step != kNoStep) {
      latest_step_ = event.step;
      latest_batch_ns_ = event.time_ns;
      if (first_step_ == kNoStep) first_step_ = event.step;
      if (!event.attributes.empty()) note_global_step(event.attributes);
    } else if (event.kind == Kind::kStart && event.name == name::kTraining) {
      metrics_.training_ns = event.time_ns;
    }
    return;
  }
  if (event.name == name::kCheckpointSaved && continues(event.attributes)) return;
  ++totals_of(event.name).single_events;
  if (event.name >= name::kFirstUser) {
    metrics_.add(event, span, pass_.names(), pass_.reader().state().rank);
  }
  if (const auto time = device_time_of(event, pass_.names())) {
    ++device_steps_;
    for (size_t i = 0; i < time->size(); ++i) {
      device_time_[i] = wrapping_add(device_time_[i], (*time)[i]);
    }
  }
  if (ends_process(event)) end_ = moment(event, std::nullopt);
  if (event.name == name::kExceptionDetected) {
    if (exceptions_.size() == kMaxExceptions) exceptions_.pop_front();
    exceptions_.push_back(moment(event, event.track));
  }
}

[[gnu::always_inline]] inline void Summary::on_span(const Span& span, const Ending& ending) {
  NameTotals& totals = totals_of(span.name);
  uint64_t& count = totals.by_status[static_cast<size_t>(ending.status)];
  if (ending.status != Status::kOk) {
    ++count;
    const int64_t ns = std::max<int64_t>(wrapping_sub(ending.time_ns, span.start_ns), 0);
    totals.not_ok_ns = wrapping_add(totals.not_ok_ns, ns);
    return;
  }
  const auto ns = static_cast<uint64_t>(wrapping_sub(ending.time_ns, span.start_ns));
  int64_t shares = 1;
  if (span.name == name::kBatch) {
    shares = batches_in(span);
    if (span.step == latest_step_ && span.step != kNoStep) latest_step_ += shares - 1;
  } else if (span.name == name::kOptimizer) {
    next_global_step_ = wrapping_add(next_global_step_, 1);
  } else if (span.name == name::kCheckpoint) {
    const bool joined = continues(span.attributes) && totals.ok.lengthen(latest_checkpoint_ns_, ns);
    latest_checkpoint_ns_ = joined ? latest_checkpoint_ns_ + ns : ns;
    if (joined) return;
  }
  count += static_cast<uint64_t>(shares);
  totals.ok.add_shares(ns, static_cast<uint64_t>(shares));
}

Moment Summary::last() const {
  if (end_) return *end_;
  Event event;
  event.time_ns = last_ns_;
  return moment(event, std::nullopt);
}

Moment Summary::moment(const Event& event, std::optional<Track> track, Track mask) const {
  std::vector<const Span*> open;
  pass_.pairer().for_each_open([&](const Span& span) {
    if (!track || ((span.track & mask) == *track && span.name != name::kCheckpointAsync)) {
      open.push_back(&span);
    }
  });
  std::stable_sort(open.begin(), open.end(),
                   [](const Span* a, const Span* b) { return a->start_ns < b->start_ns; });
  open.resize(std::min(open.size(), kMaxOpenSpans));

  Moment moment{event.time_ns, latest_step_, event.name, std::string(event.attributes), {}};
  bool in_batch = false;
  for (const Span* span : open) {
    moment.open_spans.push_back(span->name);
    if (span->step == kNoStep || span->name == name::kCheckpointAsync || in_batch) continue;
    moment.step = span->step;
    in_batch = span->name == name::kBatch;
  }
  return moment;
}

}  // namespace stepring::spans
