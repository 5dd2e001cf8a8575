#include "spans/pairer.h"

#include <span>
#include <tuple>

namespace stepring::spans {

void Pairer::add(const Event& event) {
  if (event.kind == Kind::kSample) return;
  if (event.kind != Kind::kInstant) return add_boundary(event, sink_);
  if (!is_stack(event)) last_time_ = event.time_ns;
  enter(event.track);
  sink_.on_event(event, ends_process(event) ? nullptr : stack_->top());
  if (ends_process(event)) abort_all();
}

void Pairer::abort_all() {
  std::vector<Track> tracks;
  for (const auto& [track, stack] : stacks_) tracks.push_back(track);
  std::sort(tracks.begin(), tracks.end());
  for (const Track track : tracks) abort_above(stacks_[track], 0);
  for (const Background& each : background_) abandon(each);
  stacks_.clear();
  background_.clear();
  stack_ = nullptr;
}

void Pairer::transfer(Archive& archive, const Names& names) {
  using enum journal::field::Pass;
  archive(kStacks, stacks_, kBackground, background_, kAborted, aborted_, kLastTime, last_time_);
  archive(kGlobalStep, global_step_, kUnpairedEnds, unpaired_ends_, kBackwardSpans,
          backward_spans_);
  stack_ = nullptr;
  const auto check = [&](const Span& span) {
    archive.require(names.knows(span.name) && valid_attributes(span.attributes, names));
  };
  for (const auto& [track, stack] : stacks_) std::ranges::for_each(stack.spans, check);
  for (const Background& each : background_) check(each.span);
}

void Pairer::switch_to(Track track) {
  if (stack_ != nullptr && stack_->depth == 0) stacks_.erase(track_);
  if (stacks_.size() >= kMaxTracks && !stacks_.contains(track)) {
    abort_above(stacks_.begin()->second, 0);
    stacks_.erase(stacks_.begin());
  }
  stack_ = &stacks_[track];
  track_ = track;
}

void Pairer::make_room(Stack& stack) {
  if (stack.depth == kMaxDepth) return abort_oldest(stack);
  stack.spans.emplace_back();
}

void Pairer::note_global_step(const Event& event) {
  if (event.name != name::kBatch && event.name != name::kData) return;
  const auto given = find_attribute(event.attributes, name::kGlobalStep);
  if (given && given->type == Type::kInteger) {
    global_step_ = given->integer;
  } else if (event.name == name::kBatch) {
    global_step_ = kNoStep;
  }
}

bool Pairer::has_name(const Span& span, const Event& end) {
  return span.name == end.name ||
         (span.name == name::kCheckpoint && end.name == name::kCheckpointSync);
}

// The innermost span that `end` can end.
std::optional<size_t> Pairer::find(const Stack& stack, const Event& end, bool exact) {
  for (size_t i = stack.depth; i-- > 0;) {
    if (has_name(stack.spans[i], end) && (!exact || is_exact(stack.spans[i], end))) return i;
  }
  return std::nullopt;
}

void Pairer::end_elsewhere(const Event& event) {
  if (event.name == name::kCheckpointAsync) return end_background(event);
  for (const bool exact : {true, false}) {
    if (!exact && event.span_id != 0) break;
    if (const auto index = find(*stack_, event, exact)) {
      // Events with ids but no thread may be of many threads, so their order shows no nesting.
      if (event.span_id == 0 || event.track != 0) abort_above(*stack_, *index + 1);
      return end_at(*stack_, *index, event);
    }
    if (event.span_id == 0 && was_aborted(event)) break;
    if (end_in_other_track(event, exact)) return;
  }
  unpaired(event);
}

bool Pairer::end_in_other_track(const Event& event, bool exact) {
  Stack* oldest = nullptr;
  size_t at = 0;
  for (auto& [track, stack] : stacks_) {
    const auto index = find(stack, event, exact);
    if (index && (!oldest || stack.spans[*index].start_ns < oldest->spans[at].start_ns)) {
      oldest = &stack;
      at = *index;
    }
  }
  if (oldest == nullptr) return false;
  const Track track = oldest->spans[at].track;
  end_at(*oldest, at, event);
  if (oldest->depth == 0 && oldest != stack_) stacks_.erase(track);
  return true;
}

void Pairer::end_at(Stack& stack, size_t index, const Event& event) {
  const auto ended = stack.spans.begin() + static_cast<ptrdiff_t>(index);
  finish(*ended, event, sink_);
  if (ended->name == name::kCheckpoint) expect_background(*ended, event);
  std::rotate(ended, ended + 1, stack.spans.begin() + static_cast<ptrdiff_t>(stack.depth--));
}

void Pairer::unpaired(const Event& event) {
  ++unpaired_ends_;
  sink_.on_event(event, nullptr);
}

void Pairer::abort(const Span& span) {
  sink_.on_span(span, {std::max(last_time_, span.start_ns), Status::kAborted, {}});
}

// Not the newest: its END would then end an older span of that name, at the wrong time.
void Pairer::abort_oldest(Stack& stack) {
  const auto last = stack.spans.begin() + static_cast<ptrdiff_t>(stack.depth--);
  auto oldest = std::find_if(stack.spans.begin(), last, [](const Span& span) {
    return span.name != name::kTraining && span.name != name::kEpoch;
  });
  if (oldest == last) oldest = stack.spans.begin();
  abort(*oldest);
  std::rotate(oldest, oldest + 1, last);
}

void Pairer::abort_above(Stack& stack, size_t depth) {
  for (; stack.depth > depth; --stack.depth) {
    abort(*stack.top());
    if (aborted_.size() == 64) aborted_.erase(aborted_.begin());
    const size_t outer = depth > 0 ? depth - 1 : std::max<size_t>(stack.depth, 2) - 2;
    aborted_.push_back({stack.top()->track, stack.top()->name, stack.spans[outer].name});
  }
}

// Once a track's loop has come round again, the ENDs that it left out will not come.
void Pairer::expire_aborted(Track track, NameId begun) {
  std::erase_if(aborted_, [&](const Aborted& each) {
    return each.track == track && (each.name == begun || each.outer == begun);
  });
}

// Whether this is the late END of an aborted span, which must not end another track's.
bool Pairer::was_aborted(const Event& end) {
  const auto found = std::find_if(aborted_.begin(), aborted_.end(), [&](const Aborted& each) {
    return each.track == end.track && each.name == end.name;
  });
  if (found == aborted_.end()) return false;
  aborted_.erase(found);
  return true;
}

Span Pairer::background_of(const Span& checkpoint, int64_t start_ns) {
  Span span = checkpoint;
  span.id = span_id(checkpoint.id, 1);
  span.parent_id = checkpoint.id;
  span.parent_step = checkpoint.step;
  span.name = name::kCheckpointAsync;
  span.start_ns = start_ns;
  span.attributes.clear();
  return span;
}

void Pairer::expect_background(const Span& checkpoint, const Event& end) {
  if (checkpoint.background_over || end.status != Status::kOk) return;
  const Hope hope = find_attribute(end.attributes, name::kBackground) ? Hope::kCertain
                    : end.name == name::kCheckpointSync               ? Hope::kPossible
                                                                      : Hope::kUnlikely;
  await_background(background_of(checkpoint, end.time_ns), hope);
}

void Pairer::await_background(const Span& span, Hope hope) {
  if (background_.size() == kMaxBackground) {
    abandon(background_.front());
    background_.pop_front();
  }
  background_.push_back({span, hope});
}

void Pairer::abandon(const Background& each) {
  if (each.hope == Hope::kCertain) abort(each.span);
}

// By id, else by step, else the likeliest and then the oldest.
void Pairer::end_background(const Event& event) {
  const auto fit = [&](const Background& each) {
    const Span& span = each.span;
    return std::tuple(
        event.span_id != 0 && (event.span_id == span.id || event.span_id == span.parent_id),
        event.step != kNoStep && event.step == span.step, each.hope);
  };
  const auto best = std::max_element(background_.begin(), background_.end(),
                                     [&](const auto& a, const auto& b) { return fit(a) < fit(b); });
  const bool none = best == background_.end();
  if (none || (!std::get<0>(fit(*best)) && !std::get<1>(fit(*best)))) {
    // A quick background part can finish before the training thread has said that it is free.
    Span* open = nullptr;
    for (auto& [track, stack] : stacks_) {
      for (Span& span : std::span(stack.spans).first(stack.depth)) {
        if (span.name != name::kCheckpoint || span.background_over) continue;
        if (none || event.step == span.step) open = &span;
      }
    }
    if (open != nullptr) {
      open->background_over = true;
      return finish(background_of(*open, event.time_ns), event, sink_);
    }
  }
  if (none) return unpaired(event);
  finish(best->span, event, sink_);
  background_.erase(best);
}

}  // namespace stepring::spans
