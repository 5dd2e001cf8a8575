// The spans and single events that a reader of steps has asked for by name, with their attributes.
// Python makes the step table's further columns of them, so a new signal needs no change here.
#pragma once

#include <map>
#include <unordered_map>

#include "base/turns.h"
#include "spans/pairer.h"

namespace stepring::spans {

struct Operation {
  // With "" among the names asked for, the training thread's changes of phase are operations too.
  // A step has one as it begins, and one to kStepEnds.
  static constexpr int32_t kChange = 0;
  static constexpr int32_t kStepEnds = -1;

  int64_t start_ns;
  int64_t end_ns;   // 0 if it had not ended well when its step was read
  int64_t wait_ns;  // for how long, up to its end, it blocked training: its END's, or else all
  int32_t place;    // of its rank
  int32_t step;     // its place in the window
  int32_t name;
  int32_t phase;  // of the training thread as it began
};

struct OperationAttribute {
  uint32_t operation;
  uint16_t key;
  uint16_t is_text;
  double value;  // of a text, its number
};

struct Operations {
  std::vector<Operation> rows;
  std::vector<OperationAttribute> attributes;
  std::vector<float> sizes;  // by step: the greatest of the ranks' StepRow::size
};

// One for all the ranks of an attempt, so that a text has the same number in each.
class Vocabulary {
 public:
  // An overlay lies over other spans, and makes no phase. kOverlayIfDescribed is one only where it
  // has attributes. Python gives the first three by number.
  enum Role : uint8_t { kKept, kOverlay, kOverlayIfDescribed, kLayout, kIgnored, kUnknown };

  Vocabulary(std::map<std::string, int> kept, Turns& turns)
      : kept_(std::move(kept)), turns_(turns) {
    number("");
  }

  bool keeps_changes() const { return kept_.contains(""); }

  Role role(std::string_view name) const {
    const auto found = kept_.find(std::string(name));
    if (found != kept_.end()) return static_cast<Role>(std::clamp(found->second, 0, 2));
    return name == "RANK_LAYOUT" ? kLayout : kIgnored;
  }

  static bool overlays(Role role, std::string_view attributes) {
    return role == kOverlay || (role == kOverlayIfDescribed && !attributes.empty());
  }

  // Past the limits, that of the empty text.
  uint16_t number(std::string_view text) {
    if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    turns_.await();
    if (const auto found = fresh_.find(text); found != fresh_.end()) return found->second;
    if (texts_.size() > UINT16_MAX || bytes_ + text.size() > kMostBytes) return 0;
    bytes_ += text.size();
    const auto next = static_cast<uint16_t>(texts_.size());
    return fresh_[texts_.emplace_back(text)] = next;
  }

  // While one thread alone has it. The texts so far then need no turn.
  void settle() { numbers_.merge(fresh_); }

  const std::deque<std::string>& texts() const { return texts_; }

 private:
  static constexpr size_t kMostBytes = 16 << 20;

  const std::map<std::string, int> kept_;
  Turns& turns_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, uint16_t> numbers_, fresh_;
  size_t bytes_ = 0;
};

// One rank's, from when each begins until its step is passed over.
class OperationLog {
 public:
  static constexpr size_t kMostInStep = 1 << 16;

  OperationLog(Vocabulary& vocabulary, const Names& names)
      : vocabulary_(vocabulary), names_(names), keeps_changes_(vocabulary.keeps_changes()) {}

  [[gnu::always_inline]] Vocabulary::Role role(NameId name) {
    const bool known = name < roles_.size() && roles_[name] != Vocabulary::kUnknown;
    return known ? roles_[name] : learn_role(name);
  }

  // `span` is the one that the event starts, or null for a single event.
  void begin(const Event& event, const Span* span, int8_t phase) {
    if (role(event.name) == Vocabulary::kLayout) return set_layout(event.attributes);
    if (!add(span ? span->id : 0, event.time_ns, vocabulary_.number(names_[event.name]), phase)) {
      return;
    }
    if (span) entries_.back().end_ns = 0;
    for_each_attribute(event.attributes, [&](const Attribute& each) {
      const bool is_text = each.type == Type::kText;
      const double value = is_text                       ? vocabulary_.number(each.text)
                           : each.type == Type::kFloat   ? each.real
                           : each.type == Type::kInteger ? static_cast<double>(each.integer)
                                                         : each.type == Type::kTrue;
      attributes_.push_back({0, vocabulary_.number(names_[each.key]), is_text, value});
    });
  }

  void change(int64_t time_ns, int8_t phase) {
    if (keeps_changes_) [[unlikely]] {
      add(0, time_ns, Operation::kChange, phase);
    }
  }

  void end(const Span& span, const Ending& ending) {
    auto each = entries_.rbegin();
    for (; each != entries_.rend() && each->id != span.id; ++each) {
      if (each->start_ns < wrapping_sub(span.start_ns, kDisorderNs)) return;
    }
    if (each == entries_.rend()) return;
    if (ending.status != Status::kOk) {
      each->failed_ns = ending.time_ns;
      return;
    }
    each->end_ns = ending.time_ns;
    each->wait_ns = std::max<int64_t>(wrapping_sub(ending.time_ns, span.start_ns), 1);
    for_each_attribute(ending.attributes, [&](const Attribute& given) {
      if (given.type == Type::kInteger && names_[given.key] == "wait_ns") {
        each->wait_ns = std::clamp<int64_t>(given.integer, 0, each->wait_ns);
      }
    });
  }

  // Those since the last call belong to the step `key`, if `completed`. False if it had too many.
  bool end_step(int64_t key, bool completed) {
    for (; in_steps_ < entries_.size(); ++in_steps_) {
      entries_[in_steps_].key = key;
      entries_[in_steps_].completed = completed;
    }
    latest_ = key;
    return !std::exchange(overflowed_, false);
  }

  // The latest step stays, for `copy_latest`.
  void pass_over(int64_t key) {
    const auto kept =
        std::ranges::upper_bound(entries_, std::min(key, latest_ - 1), {}, &Entry::key);
    if (kept == entries_.begin()) return;
    const uint32_t first = attributes_from(kept);
    in_steps_ -= static_cast<size_t>(kept - entries_.begin());
    entries_.erase(entries_.begin(), kept);
    attributes_.erase(attributes_.begin(), attributes_.begin() + first);
    for (Entry& each : entries_) each.first_attribute -= first;
  }

  // `move` must keep the keys in order.
  template <typename Move>
  void renumber(Move&& move) {
    for (size_t i = 0; i < in_steps_; ++i) move(entries_[i].key);
    move(latest_);
  }

  void copy_step(int64_t key, int32_t place, int32_t step, Operations& out) const {
    // Not equal_range, whose subrange Clang 14 cannot compile.
    const auto first = std::ranges::lower_bound(entries_, key, {}, &Entry::key);
    const auto last = std::ranges::upper_bound(first, entries_.end(), key, {}, &Entry::key);
    for (auto each = first; each != last; ++each) {
      if (each->completed) copy(each, place, step, out);
    }
  }

  // Those of the last completed step, as step 0, and all since, as step 1. Here one that failed or
  // was aborted has that time as its end, and a `wait_ns` of -1.
  void copy_latest(int32_t place, Operations& out) const {
    auto each = std::ranges::lower_bound(entries_, latest_, {}, &Entry::key);
    for (; each != entries_.end(); ++each) {
      if (each->name == Operation::kChange) continue;
      Operation& row = copy(each, place, each->key == kOpenStep || !each->completed, out);
      if (each->failed_ns != 0) row.end_ns = each->failed_ns, row.wait_ns = -1;
    }
  }

  bool overflowed() const { return overflowed_; }

  // Its coordinate on each axis, from the latest RANK_LAYOUT.
  const std::map<std::string, int64_t>& layout() const { return layout_; }

 private:
  static constexpr int64_t kOpenStep = INT64_MAX;
  static constexpr int64_t kDisorderNs = 1'000'000'000;  // between the events of two threads

  struct Entry {
    int64_t key;
    uint64_t id;
    int64_t start_ns;
    int64_t end_ns;
    int64_t wait_ns;
    int64_t failed_ns;
    uint32_t first_attribute;
    uint16_t name;
    int8_t phase;
    bool completed;  // its step
  };

  [[gnu::noinline]] Vocabulary::Role learn_role(NameId name) {
    if (name >= roles_.size()) roles_.resize(name + 1, Vocabulary::kUnknown);
    return roles_[name] = vocabulary_.role(names_[name]);
  }

  bool add(uint64_t id, int64_t time_ns, uint16_t name, int8_t phase) {
    overflowed_ |= entries_.size() - in_steps_ == kMostInStep;
    if (overflowed_) return false;
    const auto attributes = static_cast<uint32_t>(attributes_.size());
    entries_.push_back({kOpenStep, id, time_ns, time_ns, 0, 0, attributes, name, phase, true});
    return true;
  }

  Operation& copy(std::vector<Entry>::const_iterator entry, int32_t place, int32_t step,
                  Operations& out) const {
    for (uint32_t i = entry->first_attribute; i < attributes_from(entry + 1); ++i) {
      out.attributes.emplace_back(attributes_[i]).operation =
          static_cast<uint32_t>(out.rows.size());
    }
    out.rows.push_back(
        {entry->start_ns, entry->end_ns, entry->wait_ns, place, step, entry->name, entry->phase});
    return out.rows.back();
  }

  uint32_t attributes_from(std::vector<Entry>::const_iterator entry) const {
    return entry == entries_.end() ? static_cast<uint32_t>(attributes_.size())
                                   : entry->first_attribute;
  }

  void set_layout(std::string_view attributes) {
    layout_.clear();
    for_each_attribute(attributes, [&](const Attribute& each) {
      if (each.type == Type::kInteger && each.integer >= 0 && each.key >= name::kFirstUser) {
        layout_[std::string(names_[each.key])] = each.integer;
      }
    });
  }

  Vocabulary& vocabulary_;
  const Names& names_;
  const bool keeps_changes_;
  std::vector<Vocabulary::Role> roles_;  // by NameId
  std::vector<Entry> entries_;           // in order of key
  std::vector<OperationAttribute> attributes_;
  size_t in_steps_ = 0;  // how many entries have a key
  int64_t latest_ = -1;  // the key of the last completed step
  bool overflowed_ = false;
  std::map<std::string, int64_t> layout_;
};

}  // namespace stepring::spans
