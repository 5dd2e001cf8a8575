#include "ring/session.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace stepring::ring {
namespace {

File create_locked(const std::string& path) {
  // Until it is locked, a new ring looks abandoned, and a sweep may remove it.
  for (int tries = 0; tries < 100; ++tries) {
    File file = File::open_private(path, O_CREAT | O_EXCL);
    if (!file && errno != EEXIST) throw_errno(path);
    if (file && file.try_lock(kWriterLock) && !file.deleted()) return file;
    sleep_ns(kMillisecond);
  }
  throw std::system_error(EEXIST, std::generic_category(), path);
}

}  // namespace

Session::Session(const SessionOptions& options)
    : place_(options.place), path_(place_.ring_path(options.stream)), hub_(Hub::join(place_)) {
  try {
    const size_t size = std::clamp(options.ring_bytes, kMinRingBytes, kMaxRingBytes);
    file_ = create_locked(path_);
    file_.reserve(size);
    mapping_ = Mapping(path_, size);
    writer_ = std::make_shared<Writer>(mapping_.bytes(), options.description,
                                       [this] { hub_.ring_bell(); });
    if (options.interpreter) stacks_ = std::make_unique<StackWatch>(*writer_, *options.interpreter);
    keeper_ = std::make_unique<Keeper>(place_, header(), file_, options.helper, stacks_.get());
  } catch (...) {
    release();
    throw;
  }
  ++hub_.header().joins;
  hub_.ring_bell();
}

Session::~Session() { release(); }

void Session::release() {
  keeper_.reset();
  // A ring with events still in it is left for a flusher, which removes it once they are safe.
  if (file_ && (!writer_ || header().journalled >= writer_->recorded())) unlink(path_.c_str());
  file_ = {};
  hub_.leave();
  hub_.ring_bell();
  try {
    Hub::remove_if_unused(place_);
  } catch (const std::system_error&) {  // the next sweep will
  }
}

void Session::stop_stacks() const {
  if (stacks_) stacks_->stop();
}

void Session::request_flush() const {
  ++header().flush_requests;
  hub_.ring_bell();
}

std::string Session::export_error() const {
  std::string text;
  for (const std::atomic<char>& shared : header().export_error) {
    const char c = shared;
    if (c == '\0') break;
    text += c;
  }
  return text;
}

}  // namespace stepring::ring
