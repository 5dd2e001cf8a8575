// The thread that drains every ring of one place. Its host, a helper or the trainer, does the
// export.
#pragma once

#include <memory>

#include "ring/hub.h"

namespace stepring::flusher {

// Any thread may call anything. No call waits for the file system.
class Flusher {
 public:
  struct Changes {
    std::vector<std::string> streams;  // whose rings were taken on
    bool urgent = false;               // a writer asked for a flush or is gone, or idle() began
  };

  // `claim` is from Hub::claim.
  Flusher(const ring::Place& place, File claim);
  ~Flusher();

  // What has happened since the last call. Waits until there is something, or for `timeout_ns`.
  Changes wait(int64_t timeout_ns);

  // Tells a stream's writer how its export is going.
  void report_export(const std::string& stream, uint64_t cursor, uint64_t rejected,
                     std::string_view error);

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
