// The reading half of ring/format.h.
#pragma once

#include <span>
#include <vector>

#include "ring/format.h"

namespace stepring::ring {

// For the one holder of kDrainLock. Whatever the memory holds, it stays inside it and returns.
class Reader {
 public:
  static bool holds_ring(std::span<char> memory);

  // holds_ring(memory) is true.
  explicit Reader(std::span<char> memory);

  Header& header() const { return *layout_.header; }
  const Names& names() const { return names_; }
  About about() const;
  std::string run_path() const;

  // How far reading has got. The caller keeps the journal's part of it.
  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }

  // Hands unread events to `take` in order of time, until it returns false after taking one.
  // True if that is why it stopped.
  template <typename Take>
  bool read(Take&& take);

  // Call stage(), write the journal, then commit() or roll_back().
  void stage();
  void commit();
  void roll_back();

  // What a flusher staged before it died, if it did. Follow with commit() or roll_back().
  bool resume_staged();
  // Goes back to the latest commit, and leaves what is staged undecided.
  void rewind() { progress_ = header().progress[phase_ / 2 % 2]; }

  // The parts of the memory that reading on from here can touch, in order.
  std::vector<std::span<const char>> parts_in_use() const;

 private:
  struct Unread {
    size_t lane;
    uint64_t settled;  // the head at the first look
    uint64_t head;     // and at the second
    const char* block = nullptr;
    uint64_t block_position = 0;
    int64_t time = 0;  // of the event that peek() found
    uint64_t word = 0;
  };

  void look();
  void read_names();
  void release();
  bool seek_event(Unread& unread);
  bool read_attributes(const Unread& unread, Event& event);
  void skip_damage(const Unread& unread);
  const char* find_block(size_t lane, uint64_t position);

  // Moves to the lane's next event. False if there is none.
  [[gnu::always_inline]] bool peek(Unread& unread) {
    const uint64_t tail = progress_.lanes[unread.lane].tail;
    const uint64_t offset = tail - unread.block_position;
    if (tail == unread.head) return false;
    if (unread.block == nullptr || offset >= kBlockBytes) return seek_event(unread);
    unread.time = load<int64_t>(unread.block + offset);
    unread.word = load<uint64_t>(unread.block + offset + sizeof(int64_t));
    return (unread.word & kControlBits) == 0 || seek_event(unread);
  }

  Layout layout_;
  Progress progress_;
  uint64_t phase_;
  Names names_;
  NameId next_name_ = name::kFirstUser;
  size_t names_read_ = 0;
  size_t last_block_ = 0;
  std::vector<Unread> unread_;
  std::string attributes_;
};

template <typename Take>
bool Reader::read(Take&& take) {
  look();
  while (!unread_.empty()) {
    const auto by_time = [](const Unread& a, const Unread& b) { return a.time < b.time; };
    std::iter_swap(unread_.begin(), std::min_element(unread_.begin(), unread_.end(), by_time));
    const int64_t until = unread_.size() == 1
                              ? INT64_MAX
                              : std::min_element(unread_.begin() + 1, unread_.end(), by_time)->time;
    Unread unread = unread_.front();
    auto& lane = progress_.lanes[unread.lane];
    bool more;
    do {
      // Published during the looks: an earlier event in another lane may not be visible yet.
      // That is left to the next look, since chasing a busy writer would only slow it down.
      if (static_cast<int64_t>(lane.tail - unread.settled) >= 0) return false;
      Event event;
      event.time_ns = unread.time;
      event.step = step_of(unread.word);
      event.track = lane.track;
      event.name = name_of(unread.word);
      event.kind = kind_of(unread.word);
      event.status = status_of(unread.word);
      if (names_.knows(event.name) &&
          ((unread.word & kHasAttributes) == 0 || read_attributes(unread, event))) {
        lane.tail += record_size(event.attributes.size());
        if (!take(event)) return true;
      } else {
        skip_damage(unread);
      }
      more = peek(unread);
    } while (more && unread.time <= until);
    unread_.front() = more ? unread : unread_.back();
    if (!more) unread_.pop_back();
  }
  return false;
}

}  // namespace stepring::ring
