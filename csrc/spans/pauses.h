// What a recorder adds of its own accord, at any moment: collections, compiles, allocator retries.
#pragma once

#include "base/attributes.h"
#include "base/names.h"

namespace stepring::spans {

// A pause is in no bucket or phase, and is no sign of progress. A program's own span of the same
// name lacks the attribute, and is like any other.
[[gnu::noinline]] inline bool names_a_pause(NameId name, std::string_view attributes,
                                            const Names& names) {
  const std::string_view text = names[name];
  const std::string_view key = text == "GC"                                      ? "generation"
                               : text == "COMPILE"                               ? "function"
                               : text == "SHORT_GC" || text == "ALLOCATOR_RETRY" ? "count"
                                                                                 : "";
  bool found = false;
  if (key.empty()) return false;
  for_each_attribute(attributes, [&](const Attribute& each) { found |= names[each.key] == key; });
  return found;
}

// Of a span, `attributes` are its START's.
[[gnu::always_inline]] inline bool is_pause(NameId name, std::string_view attributes,
                                            const Names& names) {
  return name >= name::kFirstUser && !attributes.empty() && names_a_pause(name, attributes, names);
}

}  // namespace stepring::spans
