#include "samples/stream.h"

#include <unistd.h>

#include <charconv>

#include "samples/origin.h"

namespace stepring::samples {
namespace {

constexpr size_t kBlockBytes = 128 << 10;
constexpr int64_t kLongestGapNs = 86'400 * kSecond;

}  // namespace

void Stream::update() {
  walk_.update([&](journal::ChunkDecoder& chunk, journal::Position at, size_t size) {
    const Block* last = blocks_.empty() ? nullptr : &blocks_.back();
    if (last == nullptr || last->size >= kBlockBytes || last->at.segment != at.segment ||
        last->at.bytes + last->size != at.bytes) {
      blocks_.push_back({at});
    }
    Block& block = blocks_.back();
    block.size += size;
    chunk.decode(names_, [&](const Event& event) {
      if (event.kind == Kind::kInstant && names_[event.name] == kDefinition) define(event);
      if (event.kind != Kind::kSample) return;
      block.first_ns = std::min(block.first_ns, event.time_ns);
      block.last_ns = std::max(block.last_ns, event.time_ns);
    });
  });
}

int64_t Stream::longest_gap_ns() const {
  const std::string_view text = lookup(about(), ".longest_gap_ns", "0");
  int64_t gap_ns = 0;
  std::from_chars(text.data(), text.data() + text.size(), gap_ns);
  return std::clamp<int64_t>(gap_ns, 0, kLongestGapNs);
}

void Stream::define(const Event& event) {
  std::map<std::string_view, std::string> fields;
  for_each_attribute(event.attributes,
                     [&](const Attribute& field) { fields[names_[field.key]] = field.text; });
  if (metrics_.size() < kNameIdLimit) metrics_[fields["name"]] = {fields["unit"], fields["kind"]};
}

std::string_view Stream::load(const Block& block, std::string& bytes) const {
  const File file = walk_.open(block.at.segment);
  if (!file) return {};
  bytes.resize(block.size);
  for (size_t got = 0; got < block.size;) {
    const ssize_t more = pread(file.descriptor(), bytes.data() + got, block.size - got,
                               static_cast<off_t>(block.at.bytes + got));
    if (more < 0 && errno == EINTR) continue;
    if (more < 0) throw_errno("the run's samples");
    if (more == 0) return {bytes.data(), got};
    got += static_cast<size_t>(more);
  }
  return bytes;
}

}  // namespace stepring::samples
