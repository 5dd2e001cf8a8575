// Pairs the STARTs and ENDs of one process into spans, in bounded memory.
#pragma once

#include <deque>
#include <span>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "base/archive.h"
#include "base/attributes.h"
#include "journal/totals_format.h"
#include "spans/ids.h"

namespace stepring::spans {

struct Span {
  uint64_t id = 0;
  uint64_t parent_id = 0;
  int64_t start_ns = 0;
  int64_t step = kNoStep;
  int64_t parent_step = kNoStep;
  int64_t global_step = kNoStep;
  Track track = 0;
  NameId name = 0;
  bool in_validation = false;
  bool background_over = false;  // of a CHECKPOINT that is still open
  std::string attributes;        // its START's

  void transfer(Archive& archive) {
    using enum journal::field::Span;
    archive(kId, id, kParentId, parent_id, kStartNs, start_ns, kStep, step);
    archive(kParentStep, parent_step, kGlobalStep, global_step, kTrack, track, kName, name);
    archive(kInValidation, in_validation, kBackgroundOver, background_over, kAttributes,
            attributes);
  }
};

// How many steps a BATCH stands for. Each is taken to have had an equal share of its time.
inline int64_t batches_in(const Span& span) {
  constexpr int64_t kMost = 1 << 16;
  if (span.attributes.empty() || span.step > kMaxStep - kMost) return 1;
  const auto given = find_attribute(span.attributes, name::kBatches);
  return given && given->type == Type::kInteger ? std::clamp<int64_t>(given->integer, 1, kMost) : 1;
}

struct Ending {
  int64_t time_ns;  // never before the start
  Status status;
  std::string_view attributes;
};

// The sink has:
//   on_event(event, span)   for every event but a sample. `span` is the one that it starts or ends,
//                           or for a single event the one around it; null if there is none
//   on_span(span, ending)   when a span is over, however that came about
// What is seldom called takes its Event by value, so that the usual one can stay in registers.
template <typename Sink>
class Pairer {
 public:
  static constexpr size_t kMaxDepth = 256;
  static constexpr size_t kMaxTracks = 16384;
  static constexpr size_t kMaxBackground = 1024;

  explicit Pairer(Sink& sink) : sink_(sink) {}

  void set_process(std::string_view process) { process_hash_ = hash_text(process); }

  [[gnu::always_inline]] void add(const Event& event) {
    if (event.kind == Kind::kSample) return;
    if (!is_stack(event)) last_time_ = event.time_ns;
    if (stack_ == nullptr || event.track != track_) [[unlikely]] {
      switch_to(event.track);
    }
    if (event.kind == Kind::kStart) {
      start(event);
    } else if (event.kind == Kind::kEnd) {
      end(event);
    } else if (ends_process(event)) {
      end_process(event);
    } else {
      sink_.on_event(event, stack_->top());
    }
  }

  // Also for a gap in the events: the END of any open span may have been in it, and the next END
  // of that name would then give a span that never was.
  void abort_all() {
    std::vector<Track> tracks;
    for (const auto& [track, stack] : stacks_) tracks.push_back(track);
    std::sort(tracks.begin(), tracks.end());
    for (const Track track : tracks) abort_above(stacks_[track], 0);
    for (const Background& each : background_) abandon(each);
    stacks_.clear();
    background_.clear();
    stack_ = nullptr;
  }

  // Visits the open spans, each track's from the outside in.
  template <typename Visit>
  void for_each_open(Visit&& visit) const {
    for (const auto& [track, stack] : stacks_) {
      for (size_t i = 0; i < stack.depth; ++i) visit(stack.spans[i]);
    }
    for (const Background& each : background_) {
      if (each.hope == Hope::kCertain) visit(each.span);
    }
  }

  // The framework's count of optimizer steps where the latest batch had one, else `step`.
  int64_t global_step(int64_t step) const {
    return step == kNoStep || global_step_ == kNoStep ? step : global_step_;
  }

  void transfer(Archive& archive, const Names& names) {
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

  uint64_t unpaired_ends() const { return unpaired_ends_; }
  uint64_t backward_spans() const { return backward_spans_; }  // that ended before they began

 private:
  // Spans above `depth` are kept, so that their strings are used again.
  struct Stack {
    std::vector<Span> spans;
    size_t depth = 0;
    Span* top() { return depth == 0 ? nullptr : &spans[depth - 1]; }

    void transfer(Archive& archive) {
      spans.resize(depth);
      archive(journal::field::Stack::kSpans, spans);
      depth = spans.size();
      archive.require(depth <= kMaxDepth);
    }
  };

  // How likely a CHECKPOINT_ASYNC_END is to come for a checkpoint.
  enum class Hope { kUnlikely, kPossible, kCertain };
  struct Background {
    Span span;
    Hope hope;
    void transfer(Archive& archive) {
      using enum journal::field::Background;
      archive(kSpan, span, kHope, hope);
    }
  };

  // A span that was aborted, and whose END may yet come.
  struct Aborted {
    Track track;
    NameId name;
    NameId outer;  // the span whose END aborted it, else the one around it, else itself
    void transfer(Archive& archive) {
      using enum journal::field::Aborted;
      archive(kTrack, track, kName, name, kOuter, outer);
    }
  };

  [[gnu::noinline]] void end_process(Event event) {
    sink_.on_event(event, nullptr);
    abort_all();
  }

  [[gnu::noinline]] void switch_to(Track track) {
    if (stack_ != nullptr && stack_->depth == 0) stacks_.erase(track_);
    if (stacks_.size() >= kMaxTracks && !stacks_.contains(track)) {
      abort_above(stacks_.begin()->second, 0);
      stacks_.erase(stacks_.begin());
    }
    stack_ = &stacks_[track];
    track_ = track;
  }

  [[gnu::always_inline]] void start(const Event& event) {
    Stack& stack = *stack_;
    if (!aborted_.empty()) expire_aborted(event);
    if (stack.depth == stack.spans.size()) [[unlikely]] {
      make_room(stack);
    }
    const Span* const parent = stack.top();
    Span& span = stack.spans[stack.depth];
    span.id = event.span_id != 0 ? event.span_id : span_id(process_hash_, event.sequence);
    span.parent_id = parent ? parent->id : 0;
    span.parent_step = parent ? parent->step : kNoStep;
    span.in_validation = parent && (parent->in_validation || parent->name == name::kValidation);
    span.background_over = false;
    span.start_ns = event.time_ns;
    span.step = event.step;
    span.track = event.track;
    span.name = event.name;
    if (event.attributes.empty()) [[likely]] {
      span.attributes.clear();
      if (event.name == name::kBatch && !span.in_validation) global_step_ = kNoStep;
    } else {
      span.attributes = event.attributes;
      if (!span.in_validation) note_global_step(event);
    }
    span.global_step = global_step(event.step);
    sink_.on_event(event, &span);
    if (event.name == name::kCheckpointAsync) {
      await_background(span, Hope::kCertain);
    } else {
      ++stack.depth;
    }
  }

  [[gnu::noinline]] void make_room(Stack& stack) {
    if (stack.depth == kMaxDepth) return abort_oldest(stack);
    stack.spans.emplace_back();
  }

  void note_global_step(Event event) {
    if (event.name != name::kBatch && event.name != name::kData) return;
    const auto given = find_attribute(event.attributes, name::kGlobalStep);
    if (given && given->type == Type::kInteger) {
      global_step_ = given->integer;
    } else if (event.name == name::kBatch) {
      global_step_ = kNoStep;
    }
  }

  [[gnu::always_inline]] void end(const Event& event) {
    const Span* const top = stack_->top();
    if (top && top->name == event.name && event.name != name::kCheckpoint && is_exact(*top, event))
        [[likely]] {
      finish(*top, event);
      --stack_->depth;
    } else {
      end_elsewhere(event);
    }
  }

  static bool is_exact(const Span& span, const Event& end) {
    return end.span_id != 0 ? span.id == end.span_id : end.step == kNoStep || end.step == span.step;
  }

  static bool has_name(const Span& span, const Event& end) {
    return span.name == end.name ||
           (span.name == name::kCheckpoint && end.name == name::kCheckpointSync);
  }

  // The innermost span that `end` can end.
  static std::optional<size_t> find(const Stack& stack, const Event& end, bool exact) {
    for (size_t i = stack.depth; i-- > 0;) {
      if (has_name(stack.spans[i], end) && (!exact || is_exact(stack.spans[i], end))) return i;
    }
    return std::nullopt;
  }

  [[gnu::noinline]] void end_elsewhere(Event event) {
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

  bool end_in_other_track(const Event& event, bool exact) {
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

  void end_at(Stack& stack, size_t index, const Event& event) {
    const auto ended = stack.spans.begin() + static_cast<ptrdiff_t>(index);
    finish(*ended, event);
    if (ended->name == name::kCheckpoint) expect_background(*ended, event);
    std::rotate(ended, ended + 1, stack.spans.begin() + static_cast<ptrdiff_t>(stack.depth--));
  }

  [[gnu::always_inline]] void finish(const Span& span, const Event& event) {
    backward_spans_ += event.time_ns < span.start_ns;
    sink_.on_event(event, &span);
    sink_.on_span(span, {std::max(event.time_ns, span.start_ns), event.status, event.attributes});
  }

  void unpaired(const Event& event) {
    ++unpaired_ends_;
    sink_.on_event(event, nullptr);
  }

  void abort(const Span& span) {
    sink_.on_span(span, {std::max(last_time_, span.start_ns), Status::kAborted, {}});
  }

  // Not the newest: its END would then end an older span of that name, at the wrong time.
  void abort_oldest(Stack& stack) {
    const auto last = stack.spans.begin() + static_cast<ptrdiff_t>(stack.depth--);
    auto oldest = std::find_if(stack.spans.begin(), last, [](const Span& span) {
      return span.name != name::kTraining && span.name != name::kEpoch;
    });
    if (oldest == last) oldest = stack.spans.begin();
    abort(*oldest);
    std::rotate(oldest, oldest + 1, last);
  }

  void abort_above(Stack& stack, size_t depth) {
    for (; stack.depth > depth; --stack.depth) {
      abort(*stack.top());
      if (aborted_.size() == 64) aborted_.erase(aborted_.begin());
      const size_t outer = depth > 0 ? depth - 1 : std::max<size_t>(stack.depth, 2) - 2;
      aborted_.push_back({stack.top()->track, stack.top()->name, stack.spans[outer].name});
    }
  }

  // Once a track's loop has come round again, the ENDs that it left out will not come.
  [[gnu::noinline]] void expire_aborted(Event start) {
    std::erase_if(aborted_, [&](const Aborted& each) {
      return each.track == start.track && (each.name == start.name || each.outer == start.name);
    });
  }

  // Whether this is the late END of an aborted span, which must not end another track's.
  bool was_aborted(const Event& end) {
    const auto found = std::find_if(aborted_.begin(), aborted_.end(), [&](const Aborted& each) {
      return each.track == end.track && each.name == end.name;
    });
    if (found == aborted_.end()) return false;
    aborted_.erase(found);
    return true;
  }

  static Span background_of(const Span& checkpoint, int64_t start_ns) {
    Span span = checkpoint;
    span.id = span_id(checkpoint.id, 1);
    span.parent_id = checkpoint.id;
    span.parent_step = checkpoint.step;
    span.name = name::kCheckpointAsync;
    span.start_ns = start_ns;
    span.attributes.clear();
    return span;
  }

  void expect_background(const Span& checkpoint, const Event& end) {
    if (checkpoint.background_over || end.status != Status::kOk) return;
    const Hope hope = find_attribute(end.attributes, name::kBackground) ? Hope::kCertain
                      : end.name == name::kCheckpointSync               ? Hope::kPossible
                                                                        : Hope::kUnlikely;
    await_background(background_of(checkpoint, end.time_ns), hope);
  }

  [[gnu::noinline]] void await_background(const Span& span, Hope hope) {
    if (background_.size() == kMaxBackground) {
      abandon(background_.front());
      background_.pop_front();
    }
    background_.push_back({span, hope});
  }

  void abandon(const Background& each) {
    if (each.hope == Hope::kCertain) abort(each.span);
  }

  // By id, else by step, else the likeliest and then the oldest.
  void end_background(const Event& event) {
    const auto fit = [&](const Background& each) {
      const Span& span = each.span;
      return std::tuple(
          event.span_id != 0 && (event.span_id == span.id || event.span_id == span.parent_id),
          event.step != kNoStep && event.step == span.step, each.hope);
    };
    const auto best =
        std::max_element(background_.begin(), background_.end(),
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
        return finish(background_of(*open, event.time_ns), event);
      }
    }
    if (none) return unpaired(event);
    finish(best->span, event);
    background_.erase(best);
  }

  Sink& sink_;
  Stack* stack_ = nullptr;  // that of `track_`
  Track track_ = 0;
  uint64_t process_hash_ = 0;
  int64_t last_time_ = 0;
  int64_t global_step_ = kNoStep;
  uint64_t unpaired_ends_ = 0;
  uint64_t backward_spans_ = 0;
  std::unordered_map<Track, Stack> stacks_;
  std::deque<Background> background_;
  std::vector<Aborted> aborted_;
};

}  // namespace stepring::spans
