// The two directions of a process's table of names.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/bytes.h"
#include "base/event.h"

namespace stepring {

// From number to text.
class Names {
 public:
  Names() : texts_(kBuiltInNames.begin(), kBuiltInNames.end()) {}

  bool knows(uint64_t id) const { return id < texts_.size() && !texts_[id].empty(); }
  std::string_view operator[](NameId id) const { return texts_[id]; }
  NameId end() const { return static_cast<NameId>(texts_.size()); }

  // False, and no change, if the definition is not a valid one.
  bool define(uint64_t id_untrusted, std::string_view text_untrusted) {
    if (id_untrusted < name::kFirstUser || id_untrusted >= kNameIdLimit) return false;
    if (knows(id_untrusted)) return texts_[id_untrusted] == text_untrusted;
    if (text_untrusted.empty() || text_untrusted.size() > kMaxNameBytes) return false;
    if (!is_utf8(text_untrusted)) return false;
    if (id_untrusted >= texts_.size()) texts_.resize(id_untrusted + 1);
    texts_[id_untrusted] = text_untrusted;
    return true;
  }

 private:
  std::vector<std::string> texts_;
};

// From text to number, handing out numbers in order.
class NameIndex {
 public:
  static constexpr size_t kMaxNames = 4096;
  static constexpr size_t kMaxNameText = 96 << 10;
  // A flood of event names must leave room for attribute keys.
  static constexpr size_t kKeptForKeys = 512;
  static constexpr size_t kTextKeptForKeys = 16 << 10;

  NameIndex() {
    for (NameId id = 0; id < name::kBuiltInCount; ++id) ids_.emplace(kBuiltInNames[id], id);
  }

  const Names& names() const { return names_; }

  // Goes on from the names that a stream already has.
  void adopt(const Names& names) {
    for (NameId id = name::kFirstUser; id < names.end(); ++id) {
      if (!names.knows(id)) continue;
      names_.define(id, names[id]);
      ids_.emplace(names[id], id);
      count_ = id - name::kFirstUser + 1;
      text_ += names[id].size();
    }
  }

  // `text` is valid UTF-8 of 1 to kMaxNameBytes bytes. Nothing if the table is full.
  std::optional<NameId> intern(std::string_view text, bool is_key) {
    if (const auto found = ids_.find(text); found != ids_.end()) return found->second;
    if (count_ >= kMaxNames + (is_key ? kKeptForKeys : 0)) return std::nullopt;
    if (text_ + text.size() > kMaxNameText + (is_key ? kTextKeptForKeys : 0)) return std::nullopt;
    const auto id = static_cast<NameId>(name::kFirstUser + count_++);
    text_ += text.size();
    names_.define(id, text);
    ids_.emplace(text, id);
    return id;
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Names names_;
  std::unordered_map<std::string, NameId, Hash, std::equal_to<>> ids_;
  size_t count_ = 0;
  size_t text_ = 0;
};

}  // namespace stepring
