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
constexpr size_t kMostClosing = 16;             // then the writer waits for the disk

// Where no thread can be had, whoever asks for the result does the work.
constexpr auto kOnThread = std::launch::async | std::launch::deferred;

bool is_running(const std::future<int>& work) {
  return work.valid() && work.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
}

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
      if (!file_ && errno != ENOENT) throw_errno(path_);
    }
    end_ = end;
  }
  if (end_.bytes != 0 && (!file_ || file_.deleted())) {
    was_deleted_ = true;
    file_ = {};
  }
  if (!file_ || is_final || end_.bytes + size > segment_limit(max_bytes_)) begin_segment();
  return {end_.segment, end_.bytes + size};
}

void Writer::append(std::string_view chunk) {
  write_at(end_.bytes, chunk);
  end_.bytes += chunk.size();
  unsynced_ = true;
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

void Writer::close(Position end, bool sync) {
  if (!file_ && unsynced_ && sync && end.bytes != 0) {
    file_ = File::open(segment_path(path_, end.segment), O_WRONLY);
    if (!file_ && errno != ENOENT) late_error_ = errno;
    unsynced_ = static_cast<bool>(file_);
  }
  close_segment(sync);
  end_ = end;
}

void Writer::close_segment(bool sync) {
  if (!file_) return;
  if (!sync || !unsynced_) {
    if (const int error = file_.close()) late_error_ = error;
    return;
  }
  const int earlier_error = std::exchange(late_error_, ENOMEM);  // if what follows throws
  const auto finish = [file = std::make_shared<File>(std::exchange(file_, {}))] {
    const int error = fdatasync(file->descriptor()) == 0 || errno == EINVAL ? 0 : errno;
    return std::max(error, file->close());
  };
  closing_.push_back(std::async(in_background_ ? kOnThread : std::launch::deferred, finish));
  late_error_ = earlier_error;
  unsynced_ = false;
  if (closing_.size() > kMostClosing) closing_.front().wait();
  idle(/*wait=*/false);
  if (!in_background_ && late_error_ != 0) {
    throw std::system_error(std::exchange(late_error_, 0), std::generic_category(), path_);
  }
}

bool Writer::idle(bool wait) {
  for (; !closing_.empty() && (wait || !is_running(closing_.front())); closing_.pop_front()) {
    if (const int error = closing_.front().get()) late_error_ = error;
  }
  if (wait || !is_running(trimming_)) await_trim();
  return closing_.empty() && !trimming_.valid();
}

void Writer::begin_segment() {
  const uint64_t number = end_.segment + (end_.bytes != 0);
  close_segment(/*sync=*/true);
  std::filesystem::create_directories(path_);
  std::string payload;
  append_varint(payload, trim(number));
  const std::string chunk = frame_chunk(ChunkType::kAbout, payload + about_);

  const std::string path = segment_path(path_, number);
  file_ = File::open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0666);
  if (!file_) throw_errno(path);
  try {
    write_at(0, chunk);
  } catch (const std::exception&) {
    file_ = {};  // the file stays, since a reader may have opened it already
    throw;
  }
  end_ = {number, chunk.size()};
}

// Makes room for the segment `next`. The first stays, since it holds the process's start.
uint64_t Writer::trim(uint64_t next) {
  await_trim();
  const std::vector<uint64_t> numbers = list_segments(path_);
  // A large bound has many segments, which need not be measured until it may have been reached.
  const uint64_t limit = segment_limit(max_bytes_);
  uint64_t total = limit * (1 + in_background_) + size_or_zero(totals_path(path_));
  const bool near = total + (numbers.size() + 1) * limit > max_bytes_;
  for (size_t i = 0; near && i < numbers.size(); ++i) {
    total += size_or_zero(segment_path(path_, numbers[i]));
  }
  const bool must = total / 2 > max_bytes_;
  size_t oldest = 1;
  for (; total > max_bytes_ && oldest + 1 < numbers.size(); ++oldest) {
    total -= size_or_zero(segment_path(path_, numbers[oldest]));
  }
  // Once for each segment, or a full disk would have every try at beginning it fold again.
  if (oldest > 1 && std::exchange(trimmed_for_, next) != next) {
    const auto remove = [path = path_, before_trim = before_trim_, numbers, oldest, must] {
      int error = 0;
      try {
        if (before_trim) before_trim(numbers[oldest - 1]);
      } catch (const std::exception& failure) {
        if (!must) return 0;
        error = errno_of(failure);
      }
      for (size_t i = 1; i < oldest; ++i) unlink(segment_path(path, numbers[i]).c_str());
      return error;
    };
    trimming_ = std::async(in_background_ ? kOnThread : std::launch::deferred, remove);
    if (!is_running(trimming_)) await_trim();
  }
  const bool trimmed = oldest < numbers.size() && numbers[oldest] != numbers[0] + 1;
  return trimmed ? first_event(segment_path(path_, numbers[oldest])) : 0;
}

void Writer::await_trim() {
  if (const int error = trimming_.valid() ? trimming_.get() : 0) trim_error_ = error;
}

void Writer::write_at(uint64_t offset, std::string_view bytes) {
  for (uint64_t at = offset; !bytes.empty();) {
    const ssize_t written =
        pwrite(file_.descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(at));
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) {
      const int error = written < 0 ? errno : ENOSPC;
      // If this fails too, the next append overwrites the fragment.
      [[maybe_unused]] const int result = ftruncate(file_.descriptor(), static_cast<off_t>(offset));
      throw std::system_error(error, std::generic_category(), path_);
    }
    bytes.remove_prefix(static_cast<size_t>(written));
    at += static_cast<uint64_t>(written);
  }
}

}  // namespace stepring::journal
