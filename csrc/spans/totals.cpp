#include "spans/totals.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "spans/summary.h"
#include "spans/timeline.h"
#include "spans/totals_v1.h"

namespace stepring::spans {

std::optional<Totals> read_totals(const std::string& stream_path, uint64_t* unreadable_bytes) {
  const std::string path = journal::totals_path(stream_path);
  File file = File::open(path, O_RDONLY);
  if (!file && errno != ENOENT) throw_errno(path);
  journal::Segment segment(std::move(file));
  std::string bytes;
  bool untagged = false;
  while (const auto chunk = segment.next()) {
    if (chunk->version > journal::kVersion) {
      throw journal::NewerFormat(path + " is from a later release: upgrade stepring");
    }
    if (chunk->type == journal::ChunkType::kTotals) bytes += chunk->payload;
    untagged |= chunk->version == 1;
  }
  if (untagged) bytes = upgrade_totals(bytes).value_or("");
  Totals totals;
  const bool sound = segment.skipped_bytes() + segment.trailing_bytes() == 0 &&
                     load_state(bytes, totals) && load_state(totals.summary, Summary("", "")) &&
                     load_state(totals.timeline, Timeline("", "", 0, 0));
  if (unreadable_bytes != nullptr) {
    const uint64_t size = std::max<uint64_t>(segment.offset() + segment.trailing_bytes(), 1);
    *unreadable_bytes = sound || !segment.has_file() ? 0 : size;
  }
  return sound ? std::optional(std::move(totals)) : std::nullopt;
}

void write_totals(const std::string& stream_path, Totals& totals) {
  Archive archive;
  totals.transfer(archive);
  std::string chunks;
  for (size_t at = 0; at < archive.bytes().size(); at += journal::kMaxPayloadBytes) {
    chunks += journal::frame_chunk(
        journal::ChunkType::kTotals,
        std::string_view(archive.bytes()).substr(at, journal::kMaxPayloadBytes));
  }
  const std::string path = journal::totals_path(stream_path);
  const std::string draft = path + ".new";
  File file = File::open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0666);
  if (!file) throw_errno(draft);
  errno = ENOSPC;  // which is what a short write means
  // Synced, since the segments that it stands for go next.
  if (write(file.descriptor(), chunks.data(), chunks.size()) != std::ssize(chunks) ||
      fdatasync(file.descriptor()) != 0 || file.close() != 0 ||
      rename(draft.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(draft.c_str());
    errno = error;
    throw_errno(draft);
  }
}

}  // namespace stepring::spans
