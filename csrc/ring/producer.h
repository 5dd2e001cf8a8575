// What a recorder does with each call: names, steps, the choice of lane, and a full ring.
#pragma once

#include <bitset>

#include "base/steps.h"
#include "ring/session.h"

namespace stepring::ring {

// Calls must exclude each other, as they do under the GIL. It outlives its sessions: a forked
// child keeps the names and steps, and opens a session of its own.
class Producer {
 public:
  enum class Result { kDone, kLost, kMustWait };

  Producer() = default;
  Producer(const Producer&) = delete;
  ~Producer() { close(); }

  void open(const SessionOptions& options, bool wait_when_full);
  void close();
  // Nothing before open(), after close(), and in a forked child.
  Session* session() const { return session_.get(); }

  std::optional<NameId> intern(std::string_view text, bool is_key);
  void count(Loss loss);

  int64_t next_step() const { return steps_.next(); }
  int64_t latest_step() const { return steps_.latest(); }
  void set_next_step(int64_t step);
  // Whether the selected thread is inside a VALIDATION.
  bool is_validating() const { return steps_.is_validating(static_cast<uint32_t>(lane_->track())); }

  // `thread` and `context` are whatever tells the caller's threads, and their tasks, apart.
  bool is_selected(uint64_t thread, const void* context) const {
    return thread == thread_ && context == context_;
  }
  // A context that is `apart` is a track of ours, and is never taken for the thread's own.
  void select(uint64_t thread, const void* context, stacks::Address thread_state = 0,
              bool apart = false);
  void deselect();
  // Sends the next call down the slow path, and changes nothing else.
  void forget_thread() { thread_ = 0; }

  // Recording is: select() if need be; stamp(), once; then try_write() or write().
  [[gnu::always_inline]] uint64_t stamp(Kind kind, Status status, NameId name, int64_t step) {
    const int64_t assigned = steps_.assign(kind, name, step, static_cast<uint32_t>(lane_->track()));
    if (name == name::kBatch && assigned != kNoStep) {
      if (kind == Kind::kStart) lane_->count_batch();
      if (!steps_given_ && assigned == step) set_next_step(steps_.next());
    }
    return event_word(kind, status, name, assigned);
  }

  [[gnu::always_inline]] bool try_write(uint64_t word) {
    return (unfinished_.empty() || !unfinished_names_[name_of(word)]) && lane_->try_write(word);
  }

  // Says that the event just written, such as a collection's, was no progress of its thread.
  void count_pause() { lane_->count_pause(); }

  // Needs a session. After kMustWait, call it again later, or with `may_wait` false to give up.
  Result write(uint64_t word, std::string_view attributes, int64_t since_ns, bool may_wait);

 private:
  // A span whose START was dropped, or one of the same name inside it.
  struct Unfinished {
    Track track;
    NameId name;
    bool kept;
    size_t age = 0;  // how many events of its name have been kept since
  };

  static void abandon_in_child();
  void age_unfinished(NameId name);
  void watch(NameId name, bool watched);

  uint64_t thread_ = 0;
  const void* context_ = nullptr;
  Lane* lane_ = &no_lane_;
  std::vector<Unfinished> unfinished_;
  StepCounter steps_;
  bool steps_given_ = false;
  bool wait_when_full_ = false;
  std::unique_ptr<Session> session_;
  NameIndex index_;
  Lane no_lane_;  // always full, which sends the caller to the slow path
  // Covers every name in `unfinished_`; other names stay on the fast path.
  std::bitset<1 << 16> unfinished_names_;
};

}  // namespace stepring::ring
