#include "stacks/walk.h"

#include <algorithm>
#include <unordered_map>

#include "base/bytes.h"

namespace stepring::stacks {
namespace {

// A frame that has returned stays in memory, so one walk of a running thread can pair a caller
// with another's callee. In a tight loop that happens to one walk in four, and two that agree
// prove little.
constexpr int kWalksEachSide = 8;
constexpr int kTornWalksAllowed = 32;
constexpr size_t kMostFrames = 4096;
constexpr int64_t kLongestText = 1024;
constexpr int64_t kLongestLineTable = 1 << 20;
constexpr size_t kOuterFramesKept = 8;

struct RawFrame {
  Address address, code, instruction;
  uint8_t owner;
};
using Chain = std::vector<RawFrame>;  // the outermost first

struct Code {
  std::string file, name, lines;
  int32_t first_line, first_traceable;
  int64_t units;  // of two bytes
};

void append_utf8(std::string& text, uint32_t point) {
  if (point < ' ' || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) point = '?';
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  text += static_cast<char>(more == 0 ? point : 0xff80u >> more | point >> 6 * more);
  for (int i = more; i-- > 0;) text += static_cast<char>(0x80 | (point >> 6 * i & 63));
}

// The format is that of CPython's InternalDocs/code_objects.md, and the same from 3.11 on.
std::optional<int> line_of(const Code& code, int64_t unit) {
  int64_t line = code.first_line;
  const std::string& table = code.lines;
  for (size_t at = 0; at < table.size(); ++at) {
    const auto head = static_cast<uint8_t>(table[at]);
    if (head < 128) continue;  // not the first byte of an entry
    const int form = head >> 3 & 15;
    if (form == 13 || form == 14) {
      int64_t value = 0;
      for (size_t i = 0; i < 6 && at + 1 + i < table.size(); ++i) {
        value |= int64_t{table[at + 1 + i] & 63} << 6 * i;
        if ((table[at + 1 + i] & 64) == 0) break;
      }
      line += value & 1 ? -(value >> 1) : value >> 1;
    } else if (form == 11 || form == 12) {
      line += form - 10;
    }
    if ((unit -= (head & 7) + 1) >= 0) continue;
    if (line < 0 || line > INT32_MAX) return std::nullopt;
    return form == 15 ? 0 : static_cast<int>(line);
  }
  return std::nullopt;
}

class Walker {
 public:
  Walker(Memory& memory, const Layout& layout, Thread thread)
      : memory_(memory), layout_(layout), thread_(thread) {}

  // The names are read between the walks and again after them, since code can be freed.
  Stack take() {
    if (!walk_until_whole(agreed_) || !confirm()) return {};
    Stack stack = resolve();
    if (!confirm()) return {};
    stack.erase(std::ranges::mismatch(stack, resolve()).in1, stack.end());
    return stack;
  }

 private:
  bool walk(Chain& chain) {
    const auto& offsets = layout_.frame;
    memory_.forget();
    chain.clear();
    uint64_t id;
    Address at, top, limit;
    if (!memory_.get(thread_.state + layout_.thread.id, id) ||
        (thread_.id != 0 && id != thread_.id) ||
        !memory_.get(thread_.state + layout_.thread.data_top, top) ||
        !memory_.get(thread_.state + layout_.thread.data_limit, limit) ||
        !memory_.get(thread_.state + layout_.thread.frame, at) ||
        (layout_.thread.in_c_frame && !memory_.get(at + *layout_.thread.in_c_frame, at))) {
      return false;
    }
    while (at != 0) {
      RawFrame frame{at, 0, 0, 0};
      const bool popped = at >= top && at < limit;
      if (popped || chain.size() == kMostFrames || !memory_.get(at + offsets.code, frame.code) ||
          !memory_.get(at + offsets.instruction, frame.instruction) ||
          !memory_.get(at + offsets.owner, frame.owner) ||
          !memory_.get(at + offsets.previous, at)) {
        return false;
      }
      frame.code &= ~offsets.code_tags;
      chain.push_back(frame);
    }
    std::ranges::reverse(chain);
    // A generator that yields is cut off from its callers.
    return !chain.empty() && (offsets.begins_with_shim ? chain[0].owner >= offsets.first_shim
                                                       : chain[0].owner != offsets.generator);
  }

  bool walk_until_whole(Chain& chain) {
    while (!walk(chain)) {
      if (++torn_ > kTornWalksAllowed) return false;
    }
    return true;
  }

  // Cuts `agreed_` to what more walks also find. Only its innermost frame may have moved on.
  bool confirm() {
    for (int i = 0; i < kWalksEachSide; ++i) {
      if (!walk_until_whole(other_)) return false;
      size_t depth = 0;
      while (depth < std::min(agreed_.size(), other_.size())) {
        const RawFrame &a = agreed_[depth], &b = other_[depth];
        if (a.address != b.address || a.code != b.code || a.owner != b.owner) break;
        ++depth;
        if (a.instruction != b.instruction && a.owner < layout_.frame.first_shim) break;
      }
      agreed_.resize(depth);
    }
    return true;
  }

  Stack resolve() {
    memory_.forget();
    std::unordered_map<Address, Code> codes;
    Stack stack;
    for (const RawFrame& frame : agreed_) {
      if (frame.owner >= layout_.frame.first_shim) continue;
      const auto [found, is_new] = codes.try_emplace(frame.code);
      Code& code = found->second;
      if (is_new && !read_code(frame.code, code)) break;
      const int64_t unit =
          static_cast<int64_t>(frame.instruction - frame.code - layout_.code.instructions) / 2;
      if (unit < -1 || unit >= code.units) break;
      // Python itself shows no frame that has yet to begin.
      if (unit < code.first_traceable && frame.owner != layout_.frame.generator) continue;
      const std::optional<int> line = line_of(code, unit);
      if (!line) break;
      stack.push_back({code.file, code.name, *line});
    }
    return stack;
  }

  bool is_a(Address type, Address object) {
    Address found;
    return memory_.get(object + layout_.type, found) && found == type;
  }

  bool read_code(Address at, Code& code) {
    const auto& offsets = layout_.code;
    Address file, name, lines;
    int64_t size;
    if (!is_a(layout_.code_type, at) || !memory_.get(at + layout_.size, code.units) ||
        !memory_.get(at + offsets.first_line, code.first_line) ||
        !memory_.get(at + offsets.first_traceable, code.first_traceable) ||
        !memory_.get(at + offsets.file, file) || !memory_.get(at + offsets.name, name) ||
        !memory_.get(at + offsets.lines, lines) || !is_a(layout_.bytes_type, lines) ||
        !memory_.get(lines + layout_.size, size) || size < 0 || size > kLongestLineTable) {
      return false;
    }
    code.lines.resize(static_cast<size_t>(size));
    return memory_.copy(lines + layout_.bytes_data, code.lines.data(), code.lines.size()) &&
           read_text(file, code.file) && read_text(name, code.name);
  }

  bool read_text(Address at, std::string& text) {
    const auto& offsets = layout_.text;
    int64_t length;
    uint32_t state;
    if (!is_a(layout_.text_type, at) || !memory_.get(at + offsets.length, length) ||
        !memory_.get(at + offsets.state, state) || length < 0 || !(state & offsets.compact)) {
      return false;
    }
    const size_t width = state & offsets.four_bytes ? 4 : state & offsets.two_bytes ? 2 : 1;
    const auto kept = static_cast<size_t>(std::min(length, kLongestText));  // from its end
    const Address data = at + (state & offsets.ascii ? offsets.ascii_data : offsets.other_data);
    char units[4 * kLongestText];
    if (!memory_.copy(data + (static_cast<size_t>(length) - kept) * width, units, kept * width)) {
      return false;
    }
    for (const char* unit = units; unit < units + kept * width; unit += width) {
      append_utf8(text, width == 4   ? load<uint32_t>(unit)
                        : width == 2 ? load<uint16_t>(unit)
                                     : load<uint8_t>(unit));
    }
    return true;
  }

  Memory& memory_;
  const Layout& layout_;
  const Thread thread_;
  Chain agreed_, other_;
  int torn_ = 0;
};

std::string line_for(const Frame& frame) {
  std::string_view file = frame.file;
  for (const std::string_view mark :
       {"/site-packages/", "/dist-packages/", "/lib/python3.", "/lib64/python3."}) {
    if (const size_t at = file.rfind(mark); at != file.npos) {
      file.remove_prefix(at + (mark.starts_with("/lib") ? mark.rfind('/') : 0) + 1);
      break;
    }
  }
  return std::string(file) + ':' + std::to_string(frame.line) + ' ' + frame.function + '\n';
}

}  // namespace

Stack take_stack(Memory& memory, const Layout& layout, Thread thread) {
  return Walker(memory, layout, thread).take();
}

std::string to_text(const Stack& stack, size_t most_bytes) {
  std::string outer, inner;
  size_t first = 0, last = stack.size();
  for (; first < std::min(last, kOuterFramesKept); ++first) {
    const std::string line = line_for(stack[first]);
    if (outer.size() + line.size() > most_bytes / 3) break;
    outer += line;
  }
  for (; last > first; --last) {
    const std::string line = line_for(stack[last - 1]);
    if (outer.size() + inner.size() + line.size() + 4 > most_bytes) break;
    inner.insert(0, line);
  }
  outer += (last > first ? "...\n" : "") + inner;
  if (!outer.empty()) outer.pop_back();
  return outer;
}

}  // namespace stepring::stacks
