// Adds received records to the journals of their processes, each once, and has them on disk.
#pragma once

#include <deque>

#include "journal/appender.h"
#include "receive/request.h"

namespace stepring::receive {

// In a stream's About, if the server wrote it.
inline constexpr char kReceived[] = ".received";

// For one thread at a time. After a std::system_error it is of no more use.
class Stream {
 public:
  // `about` is used if the stream is new.
  Stream(const std::string& run_path, const std::string& stream, const About& about,
         uint64_t max_bytes);

  // If not, a flusher that writes into this directory, and sends here too, has stored it all.
  bool ours() const { return ours_; }
  const journal::Appender& appender() const { return appender_; }
  bool deleted() const;

  // Writes the records that are new, and returns how many came too late to be stored. Those with
  // numbers are put in order. Those without are all taken to be new, and in order.
  uint64_t write(const Request& request, std::span<const Range> ranges);
  // Has all that the stream holds survive the loss of the host.
  void sync();
  void rest() { appender_.rest(); }

 private:
  void add(const Request& request, const Record& record);
  void describe(const Resource& resource, const Record& record);
  void sync_new_files();

  std::string path_;
  journal::Appender appender_;
  bool ours_;
  bool before_batches_;
  bool unsynced_ = false;
  uint64_t bad_steps_;
  std::optional<uint64_t> synced_segment_;
  std::deque<std::pair<uint64_t, uint64_t>> holes_;  // passed over, so not resends if they come
};

struct StreamBatch {
  Stream* stream;
  std::vector<Range> ranges;
};

// Returns, once all are on disk, how many records came too late to be stored.
uint64_t store(const Request& request, std::span<const StreamBatch> batches);

}  // namespace stepring::receive
