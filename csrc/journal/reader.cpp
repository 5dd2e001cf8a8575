#include "journal/reader.h"

#include <fcntl.h>

#include "journal/writer.h"

namespace stepring::journal {

std::vector<std::string> list_streams(const std::string& run_path) {
  std::vector<std::string> streams = list_directory(run_path + "/journal");
  std::erase_if(streams, [](const std::string& name) {
    return name.find_first_not_of("0123456789abcdef") != name.npos;
  });
  return streams;
}

uint64_t Reader::trimmed_events() const {
  // A follower meets a new gap each time that trimming overtakes it.
  uint64_t total = 0;
  for (const auto& [first, end] : removed_) {
    if (end <= trimmed_before_) total += end - first;
  }
  return total;
}

void Reader::transfer(Archive& archive) {
  uint64_t skipped = skipped_bytes() + trailing_bytes();
  std::vector<uint64_t> removed;
  for (const auto& [first, end] : removed_) removed.insert(removed.end(), {first, end});
  std::vector<std::string> names;
  for (NameId id = name::kFirstUser; id < names_.end(); ++id) names.emplace_back(names_[id]);
  using enum field::Reader;
  archive(kSegment, number_, kNext, next_, kEvents, events_, kSkippedBytes, skipped);
  archive(kTrimmedBefore, trimmed_before_, kRemoved, removed, kNames, names);
  if (!archive.loading()) return;
  ready_ = false;
  earlier_bytes_ = bytes_read();
  segment_ = Segment();
  resting_ = segment_gone_ = false;
  skipped_ = skipped;
  removed_.clear();
  for (size_t i = 1; i < removed.size(); i += 2) removed_.emplace_back(removed[i - 1], removed[i]);
  for (size_t i = 0; i < names.size(); ++i) {
    archive.require(names[i].empty() || names_.define(name::kFirstUser + i, names[i]));
  }
  archive.require(number_ && events_ <= next_ && next_ < uint64_t{1} << 62);
}

bool Reader::find_events() {
  while (const Chunk* const chunk = next_chunk()) {
    if (chunk->version > kVersion) {
      throw NewerFormat(path_ + " has journal format " + std::to_string(chunk->version) +
                        ", and this release reads up to " + std::to_string(kVersion) +
                        ": upgrade stepring");
    }
    bool usable = true;
    if (chunk->type == ChunkType::kAbout) {
      ByteReader in(chunk->payload);
      trimmed_before_ = std::max(trimmed_before_, in.varint());
      std::optional<About> about = decode_about(in.rest());
      usable = about.has_value();
      if (about) about_ = std::move(*about);
    } else if (chunk->type == ChunkType::kEvents) {
      const ChunkDecoder& decoder = chunk_.emplace(chunk->payload);
      usable = decoder.ok() && decoder.first() >= next_;
      if (usable) return true;
    }
    if (!usable) skipped_ += sizeof(ChunkHeader) + chunk->payload.size();
  }
  return false;
}

inline const Chunk* Reader::next_chunk() {
  if (resting_) {
    const std::string path = segment_path(path_, *number_);
    File file = File::open(path, O_RDONLY);
    if (!file && errno != ENOENT) throw_errno(path);
    segment_gone_ |= !file;
    segment_.swap_file(std::move(file));
    resting_ = false;
  }
  for (;;) {
    if (const auto chunk = segment_.next()) return chunk;
    const std::vector<uint64_t> numbers = list_segments(path_);
    const auto later =
        number_ ? std::upper_bound(numbers.begin(), numbers.end(), *number_) : numbers.begin();
    if (later == numbers.end() || *later > last_) return nullptr;
    // This segment is final now, but may have grown since the look above.
    if (const auto chunk = segment_.next()) return chunk;

    const std::string path = segment_path(path_, *later);
    File file = File::open(path, O_RDONLY);
    if (!file && errno != ENOENT) throw_errno(path);
    skipped_ += segment_.skipped_bytes() + segment_.trailing_bytes();
    segment_gone_ |= !file || *later != (number_ ? *number_ + 1 : 0);
    earlier_bytes_ = bytes_read();
    segment_ = Segment(std::move(file));
    number_ = *later;
  }
}

}  // namespace stepring::journal
