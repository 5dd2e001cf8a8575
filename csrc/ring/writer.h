// The writing half of ring/format.h.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "ring/clock.h"
#include "ring/format.h"
#include "stacks/layout.h"

namespace stepring::ring {

// How deep into the reserve a record may reach.
enum class Urgency : uint8_t { kOrdinary, kSpanEnd, kException, kProcessEnd };

// A writer's side of one lane. For one thread at a time.
class alignas(64) Lane {
 public:
  // The whole of the common case: no lock, no allocation, no system call. False if the record
  // needs Writer::write.
  [[gnu::always_inline]] bool try_write(uint64_t word) {
    char* const at = next_;
    if (at >= limit_) [[unlikely]]
      return false;
    put_fixed(put_fixed(at, clock_.now()), word);
    publish(at, kRecordBytes);
    return true;
  }

  Track track() const { return track_; }

  void set_track(Track track) {
    track_ = track;
    if (track != written_track_) limit_ = nullptr;
  }

  // For ring/stack_watch.h, which reads them from another thread. A torn owner matches no thread.
  [[gnu::always_inline]] void count_batch() {
    batches_.store(batches() + 1, std::memory_order_relaxed);
  }
  void count_pause() { pauses_.fetch_add(1, std::memory_order_relaxed); }
  void set_owner(stacks::Thread thread, uint32_t thread_id) {
    owner_state_.store(thread.state, std::memory_order_relaxed);
    owner_id_.store(thread.id, std::memory_order_relaxed);
    owner_thread_id_.store(thread_id, std::memory_order_relaxed);
  }
  uint64_t batches() const { return batches_.load(std::memory_order_relaxed); }
  uint64_t recorded() const { return recorded_.load(std::memory_order_relaxed); }
  uint64_t moves() const { return recorded() - pauses_.load(std::memory_order_relaxed); }
  std::pair<stacks::Thread, uint32_t> owner() const {
    return {{owner_state_, owner_id_}, owner_thread_id_};
  }

 private:
  friend class Writer;

  [[gnu::always_inline]] void publish(char* at, size_t size) {
    next_ = at + size;
    position_ += size;
    head_->store(position_, std::memory_order_release);  // pairs with Reader::read
    recorded_.store(recorded_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  char* next_ = nullptr;
  char* limit_ = nullptr;  // try_write stops here
  uint64_t position_ = 0;
  std::atomic<uint64_t>* head_ = nullptr;
  std::atomic<uint64_t> recorded_{0};
  Clock<> clock_;

  char* block_end_ = nullptr;
  Urgency block_urgency_ = Urgency::kOrdinary;  // the least that may be written in this block
  Track track_ = 0;
  Track written_track_ = 0;
  std::atomic<bool> taken_{false};
  std::atomic<uint32_t> owner_thread_id_{0};
  std::atomic<uint64_t> batches_{0};
  std::atomic<uint64_t> pauses_{0};
  std::atomic<stacks::Address> owner_state_{0};
  std::atomic<uint64_t> owner_id_{0};
};

struct Description {
  std::string run_path;
  About about;
  uint64_t max_journal_bytes = 0;
  uint32_t rank = 0;
  uint32_t flags = 0;
  uint64_t first_position = 0;  // a multiple of kBlockBytes; tests start close to overflow
};

// Any thread may call anything, each with its own lane, except where noted.
class Writer {
 public:
  // `memory` is zeroed. `wake` asks the flusher to look.
  Writer(std::span<char> memory, const Description& description, std::function<void()> wake);

  Header& header() const { return *layout_.header; }

  // Nothing if all are taken.
  Lane* acquire_lane();
  static void release_lane(Lane& lane);
  // Never handed out by acquire_lane: for callers that exclude each other by other means.
  Lane& shared_lane() { return lanes_[0]; }
  std::span<const Lane> lanes() const { return {lanes_.get(), layout_.lane_count}; }

  // A copy of what a lane has published in its latest block. Any thread may ask, so the block may
  // be reused meanwhile, and the copy be torn.
  std::string latest_records(size_t lane) const;

  // False if there is no room. The caller then tries again later, or calls count(kDropped).
  // The event is dated `since_ns` if that is given and no earlier than the lane's last event.
  bool write(Lane& lane, uint64_t word, std::string_view attributes, Urgency urgency,
             int64_t since_ns = 0);

  // Makes known those of `names` that are not yet. For one thread at a time.
  void publish_names(const Names& names);

  void count(Loss loss) { header().losses[loss].fetch_add(1, std::memory_order_relaxed); }
  uint64_t recorded() const;

 private:
  bool next_block(Lane& lane, Urgency urgency);
  bool try_claim(size_t block, uint64_t tag);
  std::optional<size_t> claim_ordinary(uint64_t tag);

  Layout layout_;
  std::function<void()> wake_;
  std::unique_ptr<Lane[]> lanes_;
  std::array<size_t, 4> reach_;  // by Urgency: how many of the blocks it may use
  NameId next_name_ = name::kFirstUser;
  std::atomic<size_t> next_block_{0};
  std::atomic<size_t> claims_{0};
  std::atomic<uint64_t> full_at_release_{UINT64_MAX};
};

}  // namespace stepring::ring
