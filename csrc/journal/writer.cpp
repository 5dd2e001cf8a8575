#include "journal/writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>

#include "journal/chunk.h"
#include "journal/segment.h"

namespace stepring::journal {
namespace {

constexpr uint64_t kSegmentsInBound = 16;
constexpr uint64_t kMinSegmentBytes = kMaxPayloadBytes + kMaxAboutBytes;
constexpr uint64_t kMaxSegmentBytes = 8 << 20;  // so that one is soon folded

uint64_t size_or_zero(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) == 0) return static_cast<uint64_t>(status.st_size);
  if (errno != ENOENT) throw_errno(path);
  return 0;
}

uint64_t segment_limit(uint64_t max_bytes) {
  return std::clamp(max_bytes / kSegmentsInBound, kMinSegmentBytes, kMaxSegmentBytes);
}

// The number of a segment's first event; 0 if it cannot be told.
uint64_t first_event(const std::string& path) {
  Segment segment(File::open(path, O_RDONLY));
  while (const auto chunk = segment.next()) {
    if (chunk->type == ChunkType::kEvents) return ChunkDecoder(chunk->payload).first();
  }
  return 0;
}

}  // namespace

std::vector<uint64_t> list_segments(const std::string& stream_path) {
  std::vector<uint64_t> numbers;
  for (const std::string& name : list_directory(stream_path)) {
    uint64_t number = 0;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (segment_path("", number) == "/" + name) numbers.push_back(number);
  }
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

Writer::Writer(std::string stream_path, const About& about, uint64_t max_bytes,
               uint64_t first_segment, BeforeTrim before_trim)
    : path_(std::move(stream_path)),
      about_(encode_about(about)),
      max_bytes_(max_bytes),
      before_trim_(std::move(before_trim)),
      end_{first_segment, 0} {}

Position Writer::prepare(Position end, size_t size) {
  // A segment that was begun, but whose first append failed, is still the one to use.
  const bool begun_since = file_ && end_.segment > end.segment;
  bool is_final = false;
  if (!begun_since && end.bytes != 0) {
    if (!file_) {
      // The next one may have been begun just before a death or a failure. Readers have moved on.
      is_final = std::filesystem::exists(segment_path(path_, end.segment + 1));
      file_ = File::open(segment_path(path_, end.segment), O_WRONLY);
    }
    if (!file_ && errno != ENOENT) throw_errno(path_);
    end_ = end;
  }
  if (end_.bytes != 0 && (!file_ || file_.deleted())) {
    was_deleted_ = true;
    file_ = {};
  }
  if (is_final) file_ = {};
  if (!file_ || end_.bytes + size > segment_limit(max_bytes_)) begin_segment();
  return {end_.segment, end_.bytes + size};
}

void Writer::append(std::string_view chunk) {
  write_at(end_.bytes, chunk);
  end_.bytes += chunk.size();
}

void Writer::sync() {
  if (file_ && fdatasync(file_.descriptor()) != 0) throw_errno(path_);
}

void Writer::begin_sync() {
  // Only a hint: sync() reports what fails.
  if (file_) sync_file_range(file_.descriptor(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

bool Writer::settle(Position before, Position after) {
  const std::string path = segment_path(path_, after.segment);
  const uint64_t size = size_or_zero(path);
  if (size >= after.bytes) return true;
  // In a segment of its own, the unfinished chunk goes when the segment is begun again.
  if (after.segment == before.segment && before.bytes != 0 && size > before.bytes &&
      truncate(path.c_str(), static_cast<off_t>(before.bytes)) != 0) {
    throw_errno(path);
  }
  return false;
}

void Writer::begin_segment() {
  const uint64_t number = end_.segment + (end_.bytes != 0);
  std::filesystem::create_directories(path_);
  std::string payload;
  append_varint(payload, trim());
  const std::string chunk = frame_chunk(ChunkType::kAbout, payload + about_);

  const std::string path = segment_path(path_, number);
  file_ = File::open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0666);
  if (!file_) throw_errno(path);
  try {
    write_at(0, chunk);
  } catch (const std::system_error&) {
    file_ = {};  // the file stays, since a reader may have opened it already
    throw;
  }
  end_ = {number, chunk.size()};
}

// Makes room for one more segment. The first stays, since it holds the process's start.
uint64_t Writer::trim() {
  await_trim();
  const std::vector<uint64_t> numbers = list_segments(path_);
  // A large bound has many segments, which need not be measured until it may have been reached.
  const uint64_t limit = segment_limit(max_bytes_);
  uint64_t total = limit * (1 + in_background_) + size_or_zero(totals_path(path_));
  const bool near = total + (numbers.size() + 1) * limit > max_bytes_;
  for (size_t i = 0; near && i < numbers.size(); ++i) {
    total += size_or_zero(segment_path(path_, numbers[i]));
  }
  size_t oldest = 1;
  for (; total > max_bytes_ && oldest + 1 < numbers.size(); ++oldest) {
    total -= size_or_zero(segment_path(path_, numbers[oldest]));
  }
  if (oldest > 1) {
    const auto remove = [path = path_, before_trim = before_trim_, numbers, oldest] {
      if (before_trim) before_trim(numbers[oldest - 1]);
      for (size_t i = 1; i < oldest; ++i) unlink(segment_path(path, numbers[i]).c_str());
    };
    in_background_ ? void(trimming_ = std::async(std::launch::async, remove)) : remove();
  }
  const bool trimmed = oldest < numbers.size() && numbers[oldest] != numbers[0] + 1;
  return trimmed ? first_event(segment_path(path_, numbers[oldest])) : 0;
}

void Writer::await_trim() {
  if (trimming_.valid()) trimming_.get();
}

void Writer::write_at(uint64_t offset, std::string_view bytes) {
  for (uint64_t at = offset; !bytes.empty();) {
    const ssize_t written =
        pwrite(file_.descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(at));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) {
      const std::system_error error(written < 0 ? errno : ENOSPC, std::generic_category(), path_);
      // If this fails too, the next append overwrites the fragment.
      [[maybe_unused]] const int result = ftruncate(file_.descriptor(), static_cast<off_t>(offset));
      throw error;
    }
    bytes.remove_prefix(static_cast<size_t>(written));
    at += static_cast<uint64_t>(written);
  }
}

}  // namespace stepring::journal
