#include "flusher/sweep.h"

#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "flusher/drain.h"
#include "flusher/unsaved.h"

namespace stepring::flusher {
namespace {

bool is_old(const ring::Header& header) {
  const int64_t alive_at = wrapping_add(header.alive_at, header.wall_offset_ns);
  return wrapping_sub(monotonic_ns() + wall_offset_ns(), alive_at) > kKeepNs;
}

void recover(const ring::Place& place, const std::string& stream) {
  const std::string path = place.ring_path(stream);
  {
    const File file = File::open_private(path);
    if (!file || file.locked_by_another(ring::kWriterLock)) return;
    uint64_t magic = 0;
    if (pread(file.descriptor(), &magic, sizeof magic, 0) >= 0 && magic == 0) {
      // Its writer died while making it, or has yet to lock it and will make another.
      if (file.try_lock(ring::kWriterLock) && !file.deleted()) unlink(path.c_str());
      return;
    }
  }
  const std::unique_ptr<Drain> drain = Drain::attach(path, stream, /*shares_clock=*/false);
  if (!drain || !drain->writer_gone()) return;

  struct stat status;
  if (stat(drain->run_path().c_str(), &status) == 0) {
    journal::ChunkEncoder encoder;
    Drain::Outcome outcome;
    do {
      outcome = drain->pass(encoder, /*last=*/true);
    } while (outcome == Drain::Outcome::kBehind);
    if (outcome == Drain::Outcome::kFinished) return;
  } else if (errno == ENOENT && drain->header().mount_namespace == mount_namespace()) {
    return drain->discard();  // deleted by its owner, and not just a path of another container's
  } else if (!drain->park()) {
    return;
  }
  if (is_old(drain->header())) unlink(path.c_str());  // its note goes on counting the events
}

void sweep_now(const std::string& directory, const std::string& except) {
  for (const std::string& name : list_directory(directory)) {
    const std::optional<ring::FileName> file = ring::parse_file_name(name);
    if (!file) deliver_note(directory, name);
    if (!file || file->key == except) continue;
    try {
      const ring::Place place{directory, file->key};
      if (file->stream.empty()) {
        ring::Hub::remove_if_unused(place);
      } else {
        recover(place, file->stream);
      }
    } catch (const std::system_error&) {  // it went meanwhile, or is left for the next sweep
    }
  }
}

}  // namespace

void sweep(const std::string& directory, const std::string& except, int64_t timeout_ns) {
  const auto done = std::make_shared<Latch>();
  start_thread("stepring-sweep", [=] {
    try {
      sweep_now(directory, except);
    } catch (const std::exception&) {  // nothing is lost: the rings stay for the next sweep
    }
    done->open();
  }).detach();
  done->wait(timeout_ns);
}

}  // namespace stepring::flusher
