// The spans and single events that a reader of steps has asked for by name, with their attributes.
// Python makes the step table's further columns of them, so a new signal needs no change here.
#pragma once

#include <map>
#include <unordered_map>

#include "spans/pairer.h"

namespace stepring::spans {

struct Operation {
  int64_t start_ns;
  int64_t end_ns;  // 0 if it had not ended well when its step was read
  int32_t place;   // of its rank
  int32_t step;    // its place in the window
  int64_t name;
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
};

// One for all the ranks of an attempt, so that a text has the same number in each.
class Vocabulary {
 public:
  enum Role : uint8_t { kUnknown, kIgnored, kLayout, kKept, kOverlay };

  // For each name to keep, whether its spans lie over others, and so make no phase.
  explicit Vocabulary(std::map<std::string, bool> kept) : kept_(std::move(kept)) { number(""); }

  Role role(std::string_view name) const {
    const auto found = kept_.find(std::string(name));
    if (found != kept_.end()) return found->second ? kOverlay : kKept;
    return name == "RANK_LAYOUT" ? kLayout : kIgnored;
  }

  // Past the limits, that of the empty text.
  uint16_t number(std::string_view text) {
    if (const auto found = numbers_.find(text); found != numbers_.end()) return found->second;
    if (texts_.size() > UINT16_MAX || bytes_ + text.size() > kMostBytes) return 0;
    bytes_ += text.size();
    const auto next = static_cast<uint16_t>(texts_.size());
    return numbers_[texts_.emplace_back(text)] = next;
  }

  const std::deque<std::string>& texts() const { return texts_; }

 private:
  static constexpr size_t kMostBytes = 16 << 20;

  const std::map<std::string, bool> kept_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, uint16_t> numbers_;
  size_t bytes_ = 0;
};

// One rank's, from when each begins until its step is passed over.
class OperationLog {
 public:
  static constexpr size_t kMostInStep = 1 << 16;

  OperationLog(Vocabulary& vocabulary, const Names& names)
      : vocabulary_(vocabulary), names_(names) {}

  Vocabulary::Role role(NameId name) {
    if (name >= roles_.size()) roles_.resize(name + 1, Vocabulary::kUnknown);
    if (roles_[name] == Vocabulary::kUnknown) roles_[name] = vocabulary_.role(names_[name]);
    return roles_[name];
  }

  // `span` is the one that the event starts, or null for a single event.
  void begin(const Event& event, const Span* span) {
    if (role(event.name) == Vocabulary::kLayout) return set_layout(event.attributes);
    if (entries_.size() - in_steps_ == kMostInStep) {
      overflowed_ = true;
      return;
    }
    entries_.push_back({kOpenStep, span ? span->id : 0, event.time_ns, span ? 0 : event.time_ns,
                        static_cast<uint32_t>(attributes_.size()),
                        vocabulary_.number(names_[event.name]), true});
    for_each_attribute(event.attributes, [&](const Attribute& each) {
      const bool is_text = each.type == Type::kText;
      const double value = is_text                       ? vocabulary_.number(each.text)
                           : each.type == Type::kFloat   ? each.real
                           : each.type == Type::kInteger ? static_cast<double>(each.integer)
                                                         : each.type == Type::kTrue;
      attributes_.push_back({0, vocabulary_.number(names_[each.key]), is_text, value});
    });
  }

  void end(const Span& span, const Ending& ending) {
    if (ending.status != Status::kOk) return;
    for (auto each = entries_.rbegin(); each != entries_.rend(); ++each) {
      if (each->id == span.id) each->end_ns = ending.time_ns;
      if (each->id == span.id || each->start_ns < span.start_ns - kDisorderNs) return;
    }
  }

  // Those since the last call belong to the step `key`, if `completed`. False if it had too many.
  bool end_step(int64_t key, bool completed) {
    for (; in_steps_ < entries_.size(); ++in_steps_) {
      entries_[in_steps_].key = key;
      entries_[in_steps_].completed = completed;
    }
    return !std::exchange(overflowed_, false);
  }

  void pass_over(int64_t key) {
    const auto kept = std::ranges::upper_bound(entries_, key, {}, &Entry::key);
    if (kept == entries_.begin()) return;
    const uint32_t first = attributes_from(kept);
    in_steps_ -= static_cast<size_t>(kept - entries_.begin());
    entries_.erase(entries_.begin(), kept);
    attributes_.erase(attributes_.begin(), attributes_.begin() + first);
    for (Entry& each : entries_) each.first_attribute -= first;
  }

  void copy_step(int64_t key, int32_t place, int32_t step, Operations& out) const {
    const auto [first, last] = std::ranges::equal_range(entries_, key, {}, &Entry::key);
    for (auto each = first; each != last; ++each) {
      if (!each->completed) continue;
      for (uint32_t i = each->first_attribute; i < attributes_from(each + 1); ++i) {
        out.attributes.emplace_back(attributes_[i]).operation =
            static_cast<uint32_t>(out.rows.size());
      }
      out.rows.push_back({each->start_ns, each->end_ns, place, step, each->name});
    }
  }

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
    uint32_t first_attribute;
    uint16_t name;
    bool completed;  // its step
  };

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
  std::vector<Vocabulary::Role> roles_;  // by NameId
  std::vector<Entry> entries_;           // in order of key
  std::vector<OperationAttribute> attributes_;
  size_t in_steps_ = 0;  // how many entries have a key
  bool overflowed_ = false;
  std::map<std::string, int64_t> layout_;
};

}  // namespace stepring::spans
