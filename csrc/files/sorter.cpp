#include "files/sorter.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/bytes.h"

namespace stepring::files {
namespace {

constexpr size_t kPieceBytes = 128 << 10;  // of one read or write
constexpr size_t kLeastPieceBytes = 1 << 10;
constexpr size_t kRecordsInTick = 1 << 15;

[[noreturn]] void fail_to_sort(int error) {
  throw SortError(std::string("cannot sort the events: ") + std::strerror(error) +
                  ". Point TMPDIR at more space");
}

int open_temporary() {
  const char* const given = std::getenv("TMPDIR");
  for (const char* folder :
       {given, "/var/tmp", "/tmp", "."}) {  // /tmp is the likelier to be memory
    if (folder == nullptr || *folder == 0) continue;
    std::string path = std::string(folder) + "/stepring-sort-XXXXXX";
    if (const int file = mkostemp(path.data(), O_CLOEXEC); file >= 0) {
      unlink(path.c_str());
      return file;
    }
    if (errno == ENOSPC || errno == EDQUOT) break;
  }
  fail_to_sort(errno);
}

}  // namespace

Sorter::~Sorter() {
  if (spilling_.valid()) spilling_.wait();
  if (file_ >= 0) close(file_);
}

void Sorter::add(const Key& key, std::string_view record) {
  auto& [entries, records] = batch_;
  if (records.size() + entries.size() * sizeof(Entry) > memory_ / 2) begin_spill();
  entries.push_back(
      {key, static_cast<uint32_t>(records.size()), static_cast<uint32_t>(record.size())});
  records += record;
  ++count_;
}

int64_t Sorter::median_ns() {
  Sorter times(tick_, memory_);
  for (Cursor each(*this); !each.done(); each.next()) {
    times.add({0, each.key().time_ns, static_cast<int64_t>(times.count()), 0}, {});
  }
  Cursor middle(times);
  for (uint64_t left = count_ / 2; left > 0; --left) middle.next();
  return middle.key().time_ns;
}

void Sorter::Batch::sort() {
  const auto earlier = [](const Entry& a, const Entry& b) { return a.key < b.key; };
  // A merge sort, since the input is mostly in order, in ways that mislead a quicksort.
  if (!std::is_sorted(entries.begin(), entries.end(), earlier)) {
    std::stable_sort(entries.begin(), entries.end(), earlier);
  }
}

void Sorter::begin_spill() {
  end_spill();
  if (file_ < 0) file_ = open_temporary();
  std::swap(batch_, full_);
  // Where no thread can be had, end_spill() does the work.
  spilling_ = std::async(std::launch::async | std::launch::deferred, [this] { spill(); });
}

void Sorter::end_spill() {
  if (spilling_.valid()) spilling_.get();
}

void Sorter::spill() {
  full_.sort();
  std::string piece;
  for (const Entry& entry : full_.entries) {
    piece.append(reinterpret_cast<const char*>(&entry), sizeof entry);
    piece.append(full_.records.data() + entry.offset, entry.size);
    if (piece.size() >= kPieceBytes || &entry == &full_.entries.back()) {
      write_out(piece);
      piece.clear();
    }
  }
  run_ends_.push_back(file_size_);
  full_.entries.clear();
  full_.records.clear();
}

void Sorter::write_out(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) fail_to_sort(written < 0 ? errno : ENOSPC);
    bytes.remove_prefix(static_cast<size_t>(written));
    file_size_ += static_cast<uint64_t>(written);
  }
}

void Sorter::read_back(uint64_t offset, char* out, size_t size) const {
  for (size_t done = 0; done < size;) {
    const ssize_t got = pread(file_, out + done, size - done, static_cast<off_t>(offset + done));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) fail_to_sort(got < 0 ? errno : EIO);
    done += static_cast<size_t>(got);
  }
}

Sorter::Cursor::Cursor(Sorter& sorter) : sorter_(sorter) {
  if (sorter.file_ < 0) {
    sorter.batch_.sort();
  } else {
    if (!sorter.batch_.entries.empty()) sorter.begin_spill();
    sorter.end_spill();
    const size_t share = sorter.memory_ / sorter.run_ends_.size();
    const size_t size = std::clamp(share, kLeastPieceBytes, kPieceBytes);
    for (const uint64_t end : sorter.run_ends_) {
      runs_.push_back({runs_.empty() ? 0 : runs_.back().end, end, std::string(size, 0)});
    }
    for (Run& run : runs_) {
      take_entry(run);
      waiting_.push_back(&run);
    }
    // Sorted, it is a heap.
    std::sort(waiting_.begin(), waiting_.end(),
              [](const Run* a, const Run* b) { return a->entry.key < b->entry.key; });
  }
  arrive();
}

void Sorter::Cursor::next() {
  if (++position_ % kRecordsInTick == 0) sorter_.tick_();
  if (current_ != nullptr && !take_entry(*current_)) current_ = nullptr;
  arrive();
}

void Sorter::Cursor::arrive() {
  if (runs_.empty()) {
    const auto& [entries, records] = sorter_.batch_;
    entry_ = position_ < entries.size() ? &entries[position_] : nullptr;
    if (entry_ != nullptr) record_ = {records.data() + entry_->offset, entry_->size};
    return;
  }
  const auto later = [](const Run* a, const Run* b) { return b->entry.key < a->entry.key; };
  if (!waiting_.empty() && (current_ == nullptr || later(current_, waiting_.front()))) {
    std::pop_heap(waiting_.begin(), waiting_.end(), later);
    std::swap(current_, waiting_.back());
    if (waiting_.back() == nullptr) {
      waiting_.pop_back();
    } else {
      std::push_heap(waiting_.begin(), waiting_.end(), later);
    }
  }
  entry_ = current_ == nullptr ? nullptr : &current_->entry;
  if (entry_ != nullptr) record_ = take(*current_, entry_->size);
}

bool Sorter::Cursor::take_entry(Run& run) {
  if (run.offset == run.end) return false;
  run.entry = load<Entry>(take(run, sizeof(Entry)).data());
  return true;
}

std::string_view Sorter::Cursor::take(Run& run, size_t size) {
  const uint64_t offset = run.offset;
  run.offset += size;
  if (size > run.buffer.size()) {
    run.buffered = {};
    large_.resize(size);
    sorter_.read_back(offset, large_.data(), size);
    return large_;
  }
  if (size > run.buffered.size()) {
    run.buffered = {run.buffer.data(), std::min<uint64_t>(run.buffer.size(), run.end - offset)};
    sorter_.read_back(offset, run.buffer.data(), run.buffered.size());
  }
  const std::string_view bytes = run.buffered.substr(0, size);
  run.buffered.remove_prefix(size);
  return bytes;
}

bool Doubles::is_repeat(int64_t start_ns, int64_t end_ns, std::string_view record) {
  if (times_ == std::pair(start_ns, end_ns)) {
    return record == first_ || !others_.emplace(record).second;
  }
  times_ = {start_ns, end_ns};
  first_ = record;
  others_.clear();
  return false;
}

}  // namespace stepring::files
