// Pairs the STARTs and ENDs of one process into spans, in bounded memory.
#pragma once

#include <deque>
#include <memory>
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
class Pairer {
 public:
  static constexpr size_t kMaxDepth = 256;
  static constexpr size_t kMaxTracks = 16384;
  static constexpr size_t kMaxBackground = 1024;

  template <typename Sink>
  explicit Pairer(Sink& sink)
      : sink_{&sink,
              [](void* to, const Event& event, const Span* span) {
                static_cast<Sink*>(to)->on_event(event, span);
              },
              [](void* to, const Span& span, const Ending& ending) {
                static_cast<Sink*>(to)->on_span(span, ending);
              }} {}
  Pairer(const Pairer&) = delete;

  void set_process(std::string_view process) { process_hash_ = hash_text(process); }

  void add(const Event& event);

  // The same for a START or an END, compiled together with the constructor's sink.
  template <typename Sink>
  [[gnu::always_inline]] void add_boundary(const Event& event, Sink& sink) {
    last_time_ = event.time_ns;
    enter(event.track);
    event.kind == Kind::kStart ? start(event, sink) : end(event, sink);
  }

  // Also for a gap in the events: the END of any open span may have been in it, and the next END
  // of that name would then give a span that never was.
  void abort_all();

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

  void transfer(Archive& archive, const Names& names);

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

  // The sink, for all but the usual events.
  struct AnySink {
    void on_event(const Event& event, const Span* span) const { tell_event(sink, event, span); }
    void on_span(const Span& span, const Ending& ending) const { tell_span(sink, span, ending); }

    void* sink;
    void (*tell_event)(void*, const Event&, const Span*);
    void (*tell_span)(void*, const Span&, const Ending&);
  };

  [[gnu::always_inline]] void enter(Track track) {
    if (stack_ == nullptr || track != track_) [[unlikely]] {
      switch_to(track);
    }
  }

  template <typename Sink>
  [[gnu::always_inline]] void start(const Event& event, Sink& sink) {
    Stack& stack = *stack_;
    if (!aborted_.empty()) [[unlikely]] {
      expire_aborted(event.track, event.name);
    }
    if (stack.spans.data() + stack.depth == std::to_address(stack.spans.end())) [[unlikely]] {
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
      if (!span.attributes.empty()) span.attributes.clear();
      if (event.name == name::kBatch && !span.in_validation) global_step_ = kNoStep;
    } else {
      span.attributes = event.attributes;
      if (!span.in_validation) note_global_step(event);
    }
    span.global_step = global_step(event.step);
    sink.on_event(event, &span);
    if (event.name == name::kCheckpointAsync) {
      await_background(span, Hope::kCertain);
    } else {
      ++stack.depth;
    }
  }

  template <typename Sink>
  [[gnu::always_inline]] void end(const Event& event, Sink& sink) {
    const Span* const top = stack_->top();
    if (top && top->name == event.name && event.name != name::kCheckpoint && is_exact(*top, event))
        [[likely]] {
      finish(*top, event, sink);
      --stack_->depth;
    } else {
      end_elsewhere(copy_of(event));
    }
  }

  static bool is_exact(const Span& span, const Event& end) {
    return end.span_id != 0 ? span.id == end.span_id : end.step == kNoStep || end.step == span.step;
  }

  template <typename Sink>
  [[gnu::always_inline]] void finish(const Span& span, const Event& event, Sink& sink) {
    backward_spans_ += event.time_ns < span.start_ns;
    sink.on_event(event, &span);
    sink.on_span(span, {std::max(event.time_ns, span.start_ns), event.status, event.attributes});
  }

  void switch_to(Track track);
  void make_room(Stack& stack);
  void note_global_step(const Event& event);
  static bool has_name(const Span& span, const Event& end);
  static std::optional<size_t> find(const Stack& stack, const Event& end, bool exact);
  void end_elsewhere(const Event& event);
  bool end_in_other_track(const Event& event, bool exact);
  void end_at(Stack& stack, size_t index, const Event& event);
  void unpaired(const Event& event);
  void abort(const Span& span);
  void abort_oldest(Stack& stack);
  void abort_above(Stack& stack, size_t depth);
  void expire_aborted(Track track, NameId begun);
  bool was_aborted(const Event& end);
  static Span background_of(const Span& checkpoint, int64_t start_ns);
  void expect_background(const Span& checkpoint, const Event& end);
  void await_background(const Span& span, Hope hope);
  void abandon(const Background& each);
  void end_background(const Event& event);

  const AnySink sink_;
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
