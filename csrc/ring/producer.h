// What a recorder does with each call: names, steps, the choice of lane, and a full ring.
#pragma once

#include "ring/session.h"
#include "spans/steps.h"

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

  // `thread` and `context` are whatever tells the caller's threads, and their tasks, apart.
  bool is_selected(uint64_t thread, const void* context) const {
    return thread == thread_ && context == context_;
  }
  void select(uint64_t thread, const void* context);
  void deselect();

  // Recording is: select() if need be; stamp(), once; then try_write() or write().
  [[gnu::always_inline]] uint64_t stamp(Kind kind, Status status, NameId name, int64_t step) {
    const int64_t assigned = steps_.assign(kind, name, step, static_cast<uint32_t>(lane_->track()));
    if (name == name::kBatch && !steps_given_ && step != kNoStep && assigned == step) {
      set_next_step(steps_.next());
    }
    return event_word(kind, status, name, assigned);
  }

  [[gnu::always_inline]] bool try_write(uint64_t word) {
    return unfinished_.empty() && lane_->try_write(word);
  }

  // Needs a session. After kMustWait, call it again later, or with `may_wait` false to give up.
  Result write(uint64_t word, std::string_view attributes, int64_t since_ns, bool may_wait);

 private:
  // A span whose START was dropped, or one of the same name inside it.
  struct Unfinished {
    Track track;
    NameId name;
    bool kept;
  };

  static void abandon_in_child();

  uint64_t thread_ = 0;
  const void* context_ = nullptr;
  Lane* lane_ = &no_lane_;
  std::vector<Unfinished> unfinished_;
  spans::StepCounter steps_;
  bool steps_given_ = false;
  bool wait_when_full_ = false;
  std::unique_ptr<Session> session_;
  NameIndex index_;
  Lane no_lane_;  // always full, which sends the caller to the slow path
};

}  // namespace stepring::ring
