#include "files/slice_reader.h"

#include "lines/json.h"
#include "spans/pass.h"

namespace stepring::files {
namespace {

class SliceReader {
 public:
  SliceReader(const SliceSource& source, const std::function<void(Slice&)>& visit)
      : pass_(source.run_path, source.stream, *this),
        visit_(visit),
        shift_ns_(source.shift_ns),
        last_ns_(source.last_ns) {}

  void read(const Advance& advance) {
    for (uint64_t told = 0; pass_.advance();) {
      const uint64_t events = pass_.reader().events();
      advance(events - std::exchange(told, events));
    }
    give_unended();
  }

  void on_chunk() {}
  void on_sample(const Event& event) { on_event(event, nullptr); }

  [[gnu::noinline]] void on_event(const Event& event, const spans::Span* span) {
    const int64_t time_ns = wrapping_add(event.time_ns, shift_ns_);
    last_ns_ = std::max(last_ns_, time_ns);
    Begun here{event.sequence, time_ns, spans::step_of(event, span), event.track, event.name};
    if (span == nullptr || event.kind == Kind::kInstant) {
      return give(here, time_ns, Outcome::kSingle, event.attributes,
                  kKindSuffixes[static_cast<size_t>(event.kind)]);
    }
    if (event.kind == Kind::kEnd) return end(event, *span, here);
    here.attributes = event.attributes;
    const auto [place, is_new] = begun_.try_emplace(span->id);
    if (!is_new) {
      here.order = place->second.order;
      unended_.push_back(std::move(place->second));
    }
    place->second = std::move(here);
  }

  // Only the pairer knows when a span with no END of its own was aborted.
  [[gnu::noinline]] void on_span(const spans::Span& span, const spans::Ending& ending) {
    if (ending.status != Status::kAborted) return;
    const int64_t start_ns = wrapping_add(span.start_ns, shift_ns_);
    const auto [place, is_new] = aborted_at_.try_emplace({span.name, start_ns}, aborted_.size());
    if (is_new) aborted_.push_back({span.name, start_ns});
    aborted_[place->second].ends.emplace_back(wrapping_add(ending.time_ns, shift_ns_), span.step);
  }

 private:
  struct Begun {
    uint64_t order = 0;
    int64_t start_ns = 0;
    int64_t step = kNoStep;
    Track track = 0;
    NameId name = 0;
    std::string attributes = {};
    std::optional<std::string> aborting_attributes = {};  // of its END, if that says "aborted"
  };

  // The aborted spans with one name and start.
  struct Aborted {
    NameId name;
    int64_t start_ns;
    std::vector<std::pair<int64_t, int64_t>> ends = {};  // and steps
    size_t given = 0;
  };

  void end(const Event& event, const spans::Span& span, Begun& begun) {
    const int64_t end_ns = begun.start_ns;
    const bool aborted = event.status == Status::kAborted;
    if (const auto found = begun_.find(span.id); found != begun_.end()) {
      begun = std::move(found->second);
      begun_.erase(found);
    } else if (event.name != name::kCheckpointAsync) {
      return;
    } else if (!aborted) {  // the background part of a checkpoint needs no START
      begun.start_ns = wrapping_add(span.start_ns, shift_ns_);
    }
    if (!aborted) {
      const auto outcome = static_cast<Outcome>(event.status);
      return give(begun, std::max(end_ns, begun.start_ns), outcome, event.attributes);
    }
    begun.aborting_attributes = event.attributes;
    unended_.push_back(std::move(begun));
  }

  void give_unended() {
    std::map<uint64_t, Begun*> in_order;
    for (auto& [id, begun] : begun_) in_order[begun.order] = &begun;
    for (const auto& [order, begun] : in_order) unended_.push_back(std::move(*begun));
    for (size_t i = unended_.size(); i-- > 0;) {
      const Begun& begun = unended_[i];
      const auto found = aborted_at_.find({begun.name, begun.start_ns});
      Aborted* const same = found == aborted_at_.end() ? nullptr : &aborted_[found->second];
      const std::string later = begun.aborting_attributes.value_or("");
      if (same != nullptr && same->given < same->ends.size()) {
        give(begun, same->ends[same->given++].first, Outcome::kAborted, later);
      } else if (same != nullptr || !begun.aborting_attributes) {
        give(begun, last_ns_, Outcome::kOpen, later);
      }
    }
    for (Aborted& each : aborted_) {
      for (; each.given < each.ends.size(); ++each.given) {
        const auto [end_ns, step] = each.ends[each.given];
        give({0, each.start_ns, step, 0, each.name}, end_ns, Outcome::kAborted, {});
      }
    }
  }

  void give(const Begun& begun, int64_t end_ns, Outcome outcome, std::string_view later_attributes,
            std::string_view suffix = {}) {
    slice_.start_ns = begun.start_ns;
    slice_.end_ns = end_ns;
    slice_.step = begun.step;
    slice_.track = begun.track;
    slice_.outcome = outcome;
    slice_.name = pass_.names()[begun.name];
    if (!suffix.empty()) slice_.name = name_.assign(slice_.name).append(suffix);
    slice_.attributes.clear();
    for (const std::string_view bytes : {std::string_view(begun.attributes), later_attributes}) {
      for_each_attribute(bytes, [&](const Attribute& attribute) {
        slice_.attributes.set(pass_.names()[attribute.key], value_of(attribute));
      });
    }
    visit_(slice_);
  }

  static Value value_of(const Attribute& attribute) {
    switch (attribute.type) {
      case Type::kInteger:
        return Value::of_integer(attribute.integer);
      case Type::kFloat:
        return std::isfinite(attribute.real)
                   ? Value::of_float(attribute.real)
                   : Value::of_text(lines::name_of_nonfinite(attribute.real));
      case Type::kText:
        return Value::of_text(attribute.text);
      default:
        return {.type = attribute.type == Type::kTrue ? Value::kTrue : Value::kFalse};
    }
  }

  spans::Pass<SliceReader> pass_;
  const std::function<void(Slice&)>& visit_;
  int64_t shift_ns_;
  int64_t last_ns_;
  std::unordered_map<uint64_t, Begun> begun_;  // by span id
  std::vector<Begun> unended_;
  std::vector<Aborted> aborted_;
  std::map<std::pair<NameId, int64_t>, size_t> aborted_at_;
  Slice slice_;
  std::string name_;
};

}  // namespace

void read_slices(const SliceSource& source, const std::function<void(Slice&)>& visit,
                 const Advance& advance) {
  SliceReader(source, visit).read(advance);
}

}  // namespace stepring::files
