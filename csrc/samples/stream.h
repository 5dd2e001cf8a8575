// One flusher's samples, indexed by time so that a stretch can be read without the rest.
//
// They are a stream of journal/format.h under <run>/samples, whose About has `.interval_ns` and
// `.longest_gap_ns`: samples further apart than that say nothing of the time between them. Events:
//
//   METRIC, an instant    the text attributes `name`, `unit` and `kind` (gauge, counter or code).
//                         It comes before the metric's first value, and again now and then.
//   gpu, link or rank     Kind::kSample. Text attributes are the device's labels, and numbers are
//                         values. A counter's values can be compared only within one track.
#pragma once

#include "samples/walk.h"

namespace stepring::samples {

// A rank's samples may be this many times further apart: with many children it is read less often.
inline constexpr int64_t kGapsOfARank = 6;

struct Metric {
  std::string unit;
  std::string kind;
};

class Stream {
 public:
  Stream(const std::string& samples_path, const std::string& stream)
      : walk_(samples_path, stream) {}

  void update();

  // Calls `visit` with each sample from `start_ns` to `end_ns`, in order.
  template <typename Visit>
  void read(int64_t start_ns, int64_t end_ns, Visit&& visit) {
    std::string bytes;
    for (const Block& block : blocks_) {
      if (block.last_ns < start_ns || block.first_ns > end_ns) continue;
      for (std::string_view rest = load(block, bytes); !rest.empty();) {
        const auto header = journal::parse_chunk_header(rest);
        if (!header || rest.size() < sizeof *header + header->payload_size) break;
        journal::ChunkDecoder chunk(rest.substr(sizeof *header, header->payload_size));
        rest.remove_prefix(sizeof *header + header->payload_size);
        if (!chunk.ok()) break;
        chunk.decode(names_, [&](const Event& event) {
          const bool within = event.time_ns >= start_ns && event.time_ns <= end_ns;
          if (within && event.kind == Kind::kSample) visit(event);
        });
      }
    }
  }

  const About& about() const { return walk_.about(); }
  const Names& names() const { return names_; }
  const std::map<std::string, Metric, std::less<>>& metrics() const { return metrics_; }
  int64_t first_ns() const { return blocks_.empty() ? INT64_MAX : blocks_.front().first_ns; }
  int64_t longest_gap_ns() const;

 private:
  // Intact chunks that lie side by side.
  struct Block {
    journal::Position at;
    size_t size = 0;
    int64_t first_ns = INT64_MAX;
    int64_t last_ns = INT64_MIN;
  };

  void define(const Event& event);
  std::string_view load(const Block& block, std::string& bytes) const;

  Walk walk_;
  Names names_;
  std::map<std::string, Metric, std::less<>> metrics_;
  std::vector<Block> blocks_;
};

}  // namespace stepring::samples
