// Moves the events of one ring into its journal, each exactly once, whoever dies and when.
#pragma once

#include <memory>

#include "journal/chunk.h"
#include "journal/writer.h"
#include "ring/hub.h"
#include "ring/reader.h"

namespace stepring::flusher {

class Drain {
 public:
  enum class Outcome {
    kCaughtUp,
    kBehind,    // call again at once
    kBlocked,   // the journal cannot be written just now
    kFinished,  // the writer is gone, its events are safe, and the ring is removed
  };

  // Nothing if the file is not a ring of this user's, or someone else is draining it.
  // `shares_clock` says that the writer's monotonic clock is this process's.
  static std::unique_ptr<Drain> attach(const std::string& path, const std::string& stream,
                                       bool shares_clock);
  ~Drain();

  // `encoder` is scratch space.
  Outcome pass(journal::ChunkEncoder& encoder);

  // Has a thread note the moment at which the writer dies, and then call `wake`.
  void watch_for_death(std::function<void()> wake);

  bool writer_gone() const { return !file_.locked_by_another(ring::kWriterLock); }
  ring::Header& header() const { return reader_.header(); }
  const std::string& run_path() const { return run_path_; }
  // Whether the writer has asked for a flush that the last pass() met. Says so once.
  bool take_flush() { return std::exchange(flushed_, false); }

 private:
  Drain(std::string path, const std::string& stream, bool shares_clock, File file, Mapping mapping);

  Outcome drain(journal::ChunkEncoder& encoder);
  bool writer_stopped() const;
  void settle();
  void add_loss_of_process(journal::ChunkEncoder& encoder);
  journal::State state() const;
  void write(journal::ChunkEncoder& encoder, const journal::State& state);
  void note_error(int error) const;

  const std::string path_;
  const bool shares_clock_;
  File file_;
  Mapping mapping_;
  ring::Reader reader_;
  const std::string run_path_;
  const int64_t wall_offset_;
  journal::Writer journal_;
  bool found_alive_ = false;
  bool settled_ = false;
  journal::State written_;
  int64_t written_at_ = 0;
  uint32_t flush_requests_ = 0;
  bool flushed_ = false;
  std::atomic<int64_t> noticed_at_{0};  // when the writer was found dead
  std::atomic<bool> detaching_{false};
  std::thread watcher_;
};

}  // namespace stepring::flusher
