// Follows a stream's chunks without decoding their events, and knows where each lies.
#pragma once

#include <fcntl.h>

#include "journal/reader.h"
#include "journal/writer.h"

namespace stepring::samples {

class Walk {
 public:
  Walk(const std::string& run_path, const std::string& stream)
      : path_(journal::stream_path(run_path, stream)) {}

  // Calls visit(decoder, position, size) for each new chunk of events. No file stays open.
  template <typename Visit>
  void update(Visit&& visit) {
    for (const uint64_t number : journal::list_segments(path_)) {
      if (number < end_.segment) continue;
      if (number > end_.segment) {
        segment_ = journal::Segment();
        end_ = {number, 0};
      }
      segment_.swap_file(open(number));
      while (const auto chunk = segment_.next()) take(*chunk, visit);
      segment_.swap_file({});
    }
  }

  // No file if the segment has been removed.
  File open(uint64_t segment) const {
    File file = File::open(journal::segment_path(path_, segment), O_RDONLY);
    if (!file && errno != ENOENT) throw_errno(path_);
    return file;
  }

  const About& about() const { return about_; }
  const std::optional<journal::State>& state() const { return state_; }

 private:
  template <typename Visit>
  void take(const journal::Chunk& chunk, Visit& visit) {
    if (chunk.version > journal::kVersion) {
      throw journal::NewerFormat(path_ + " is from a later release: upgrade stepring");
    }
    const journal::Position at{end_.segment, end_.bytes + segment_.skipped_bytes()};
    const size_t size = sizeof(journal::ChunkHeader) + chunk.payload.size();
    end_.bytes += size;
    if (chunk.type == journal::ChunkType::kAbout) {
      ByteReader in(chunk.payload);
      in.varint();
      about_ = decode_about(in.rest()).value_or(about_);
    } else if (chunk.type == journal::ChunkType::kEvents) {
      journal::ChunkDecoder decoder(chunk.payload);
      if (!decoder.ok()) return;
      state_ = decoder.state();
      visit(decoder, at, size);
    }
  }

  std::string path_;
  journal::Segment segment_;
  journal::Position end_;  // its bytes are those of intact chunks alone
  About about_;
  std::optional<journal::State> state_;
};

}  // namespace stepring::samples
