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
    kSyncing,   // the writer is gone, and its last events are on their way to the disk
    kFinished,  // the writer is gone, its events are safe or counted, and the ring is removed
  };

  // Nothing if the file is not a ring of this user's, or someone else is draining it.
  // `shares_clock` says that the writer's monotonic clock is this process's.
  static std::unique_ptr<Drain> attach(const std::string& path, const std::string& stream,
                                       bool shares_clock);
  ~Drain();

  // `encoder` is scratch space. If this may be the `last` pass, it leaves nothing under way.
  Outcome pass(journal::ChunkEncoder& encoder, bool last = false);

  // For when the writer is gone and the journal cannot be written: counts the ring's events as
  // unsaved, and shrinks it. False if it is over the bound of flusher/unsaved.h, and was removed.
  bool park();
  bool parked() const { return header().kept_bytes != 0; }
  // Removes a ring whose run is gone.
  void discard();

  // Has a thread note the moment at which the writer dies, and then call `wake`.
  void watch_for_death(std::function<void()> wake);

  // For any thread, ahead of killing the writer: has the next pass journal its loss, and sync. A
  // launcher may end the flusher along with the job, so afterwards could be too late.
  void record_abort() { aborting_ = true; }
  bool abort_recorded() const { return abort_recorded_; }
  int64_t caught_up_at() const { return caught_up_at_; }

  bool writer_gone() const { return !file_.locked_by_another(ring::kWriterLock); }
  ring::Header& header() const { return reader_.header(); }
  const std::string& run_path() const { return run_path_; }
  // Whether the writer has asked for a flush that the last pass() met. Says so once.
  bool take_flush() { return std::exchange(flushed_, false); }

 private:
  Drain(std::string path, const std::string& stream, bool shares_clock, File file, Mapping mapping);

  bool await_death();  // false if the watch is ended first
  uint32_t look_at_life();
  void end_watch();
  Outcome drain(journal::ChunkEncoder& encoder, bool last);
  Outcome hold(bool last);
  void check_journal();
  void note_unsaved();
  void set_note(uint64_t count);
  void remove_ring();
  journal::Position journal_end() const;
  bool writer_stopped() const;
  void settle();
  void add_loss_of_process(journal::ChunkEncoder& encoder);
  journal::State state() const;
  void write(journal::ChunkEncoder& encoder, const journal::State& state);
  void note_error(int error) const;

  const std::string path_;
  const std::string stream_;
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
  int64_t sent_at_ = monotonic_ns();  // when the kernel was last asked to write the segment out
  int64_t noted_at_ = 0;
  bool closed_ = false;
  uint32_t flush_requests_ = 0;
  bool flushed_ = false;
  std::atomic<int64_t> noticed_at_{0};  // when the writer was found dead
  std::atomic<int64_t> seen_alive_at_{0};
  std::atomic<bool> detaching_{false};
  Latch watch_over_;
  std::atomic<int64_t> caught_up_at_{0};
  std::atomic<bool> aborting_{false};
  std::atomic<bool> abort_recorded_{false};
  std::thread watcher_;
};

}  // namespace stepring::flusher
