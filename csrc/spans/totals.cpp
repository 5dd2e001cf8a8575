#include "spans/totals.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "journal/reader.h"

namespace stepring::spans {

std::optional<Totals> read_totals(const std::string& stream_path) {
  const std::string path = journal::totals_path(stream_path);
  File file = File::open(path, O_RDONLY);
  if (!file && errno != ENOENT) throw_errno(path);
  journal::Segment segment(std::move(file));
  std::string bytes;
  while (const auto chunk = segment.next()) {
    if (chunk->version > journal::kVersion) {
      throw journal::NewerFormat(path + " is from a later release: upgrade stepring");
    }
    if (chunk->type == journal::ChunkType::kTotals) bytes += chunk->payload;
  }
  Totals totals;
  Archive archive(bytes);
  archive(totals);
  return archive.done() && segment.skipped_bytes() == 0 ? std::optional(totals) : std::nullopt;
}

void write_totals(const std::string& stream_path, Totals& totals) {
  Archive archive;
  archive(totals);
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
