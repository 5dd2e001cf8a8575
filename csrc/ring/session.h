// A process's ring from creation to removal: the file, the writer, the hub and the keeper.
#pragma once

#include "ring/keeper.h"
#include "ring/writer.h"

namespace stepring::ring {

struct SessionOptions {
  Place place;
  std::string stream;
  size_t ring_bytes = 0;
  Description description;
  HelperCommand helper;
  std::optional<stacks::Layout> interpreter;  // if stacks are to be taken
};

class Session {
 public:
  // Throws std::system_error if the place cannot hold a ring, and leaves nothing behind.
  explicit Session(const SessionOptions& options);
  ~Session();

  const std::shared_ptr<Writer>& writer() const { return writer_; }
  Header& header() const { return writer_->header(); }
  Keeper& keeper() const { return *keeper_; }

  // Before the process's end is recorded, which nothing may follow.
  void stop_stacks() const;

  bool attended() const { return file_.locked_by_another(kDrainLock); }
  // Asks for all so far to be journalled and exported now.
  void request_flush() const;
  std::string export_error() const;

 private:
  void release();

  const Place place_;
  const std::string path_;
  Hub hub_;
  File file_;
  Mapping mapping_;
  std::shared_ptr<Writer> writer_;  // shared with threads that may end after the session
  std::unique_ptr<StackWatch> stacks_;
  std::unique_ptr<Keeper> keeper_;
};

}  // namespace stepring::ring
