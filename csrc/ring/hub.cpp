#include "ring/hub.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace stepring::ring {
namespace {

bool is_hex(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789abcdef") == text.npos;
}

}  // namespace

std::optional<FileName> parse_file_name(std::string_view name) {
  constexpr std::string_view kPrefix = "stepring-";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  name.remove_prefix(kPrefix.size());
  const std::string_view key = name.substr(0, name.find_first_of("-."));
  name.remove_prefix(key.size());
  if (!is_hex(key)) return std::nullopt;
  if (name == ".hub") return FileName{std::string(key), ""};
  if (!name.starts_with('-') || !name.ends_with(".ring")) return std::nullopt;
  const std::string_view stream = name.substr(1, name.size() - 6);
  if (!is_hex(stream)) return std::nullopt;
  return FileName{std::string(key), std::string(stream)};
}

Hub::Hub(std::string path, File file)
    : path_(std::move(path)), file_(std::move(file)), mapping_(path_, sizeof(HubHeader)) {}

Hub Hub::join(const Place& place) {
  const std::string path = place.hub_path();
  // A flusher may be removing the hub just now; then there is soon room for a new one.
  for (const int64_t deadline = monotonic_ns() + 2 * kSecond; monotonic_ns() < deadline;) {
    File file = File::open_private(path, O_CREAT);
    if (!file) throw_errno(path);
    if (file.try_lock(kMemberLock, /*shared=*/true) && !file.deleted()) {
      try {
        file.reserve(sizeof(HubHeader));
        return {path, std::move(file)};
      } catch (const std::system_error&) {
        file = {};
        remove_if_unused(place);
        throw;
      }
    }
    sleep_ns(kMillisecond);
  }
  throw std::system_error(EBUSY, std::generic_category(), path);
}

Hub Hub::serve(const Place& place, File claim) { return {place.hub_path(), std::move(claim)}; }

File Hub::claim(const Place& place) {
  File file = File::open_private(place.hub_path());
  return file && file.try_lock(kFlusherLock) ? std::move(file) : File();
}

void Hub::remove_if_unused(const Place& place) {
  const File file = File::open_private(place.hub_path());
  // In this order, so that a hub in use never seems to have a flusher that it lacks.
  if (file && !file.locked_by_another(kFlusherLock) && file.try_lock(kMemberLock) &&
      file.try_lock(kFlusherLock) && !file.deleted()) {
    unlink(place.hub_path().c_str());
  }
}

void Hub::ring_bell() const {
  ++header().bell;
  futex_wake(header().bell);
}

bool Hub::retire(uint32_t joins) {
  if (!file_.try_lock(kMemberLock)) return false;
  const bool unused = header().joins == joins;
  if (unused && !file_.deleted()) unlink(path_.c_str());
  file_.unlock(kMemberLock);
  return unused;
}

}  // namespace stepring::ring
