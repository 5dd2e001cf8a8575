// The thread that drains every ring of one place. Its host, a helper or the trainer, does the
// export.
#pragma once

#include <memory>
#include <optional>

#include "ring/hub.h"

namespace stepring::flusher {

// Any thread may call anything. No call waits for the file system.
class Flusher {
 public:
  struct Changes {
    std::vector<std::string> streams;  // whose rings were taken on
    bool urgent = false;               // a writer asked for a flush or is gone, or idle() began
  };

  struct Pulse {
    int64_t beat_age_ns;       // it grows while the writer is stopped, frozen or dead
    int64_t lag_ns;            // since the journal last had all that was in the ring
    int64_t stack_settled_at;  // see StackWatch::settle
    bool abort_recorded;
  };

  // `claim` is from Hub::claim.
  Flusher(const ring::Place& place, File claim);
  ~Flusher();

  // What has happened since the last call. Waits until there is something, or for `timeout_ns`.
  Changes wait(int64_t timeout_ns);

  // Tells a stream's writer how its export is going.
  void report_export(const std::string& stream, uint64_t cursor, uint64_t rejected,
                     std::string_view error);

  // Nothing if the stream has no ring here. Asking has the writer follow its stack for a while.
  std::optional<Pulse> pulse(const std::string& stream);
  // See Drain::record_abort.
  void record_abort(const std::string& stream);

  // Whether no writer is left, and all that can be journalled is.
  bool idle() const;
  // Ends the thread if it is still idle, so that the next writer starts a new flusher.
  bool retire();
  // Ends the thread after one more pass. False if that took over `timeout_ns`; it then ends later.
  bool stop(int64_t timeout_ns);

 private:
  struct Shared;
  std::shared_ptr<Shared>
      shared_;  // with the thread, which is detached so that no exit waits on it
};

}  // namespace stepring::flusher
