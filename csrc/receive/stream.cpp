#include "receive/stream.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "spans/folder.h"
#include "spans/summary.h"

namespace stepring::receive {
namespace {

constexpr size_t kMaxHoles = 64;

bool add_value(AttributeBuilder& builder, NameId key, const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return builder.add_bool(key, *flag);
  if (const auto* integer = std::get_if<int64_t>(&value)) return builder.add_integer(key, *integer);
  if (const auto* real = std::get_if<double>(&value)) return builder.add_float(key, *real);
  if (const auto* text = std::get_if<std::string_view>(&value)) return builder.add_text(key, *text);
  return false;
}

void sync_path(const std::string& path) {
  const File file = File::open(path, O_RDONLY);
  if (!file || fsync(file.descriptor()) != 0) throw_errno(path);
}

}  // namespace

Stream::Stream(const std::string& run_path, const std::string& stream, const About& about,
               uint64_t max_bytes)
    : path_(journal::stream_path(run_path, stream)),
      appender_(run_path, stream, about, max_bytes, spans::folder(run_path, stream)) {
  const auto summary = std::make_unique<spans::Summary>(run_path, stream);
  summary->update();
  const About& stored = summary->pass().reader().about();
  ours_ = stored.empty() || stored.contains(kReceived);
  before_batches_ = summary->first_step() == kNoStep;
  bad_steps_ = appender_.state().losses[kBadSteps];
}

bool Stream::deleted() const {
  struct stat status;
  return stat(path_.c_str(), &status) != 0 || !S_ISDIR(status.st_mode);
}

uint64_t Stream::write(const Request& request, std::span<const Range> ranges) {
  if (!ours_) return 0;
  std::vector<const Record*> records;
  for (const auto& [first, end] : ranges) {
    for (size_t i = first; i < end; ++i) records.push_back(&request.records().at(i));
  }
  if (!std::ranges::is_sorted(records, {}, &Record::sequence)) {
    std::ranges::stable_sort(records, {}, &Record::sequence);
  }

  const uint64_t before = appender_.cursor();
  uint64_t too_late = 0;
  for (const Record* record : records) {
    const uint64_t sequence = record->sequence.value_or(appender_.cursor());
    if (sequence < appender_.cursor()) {
      too_late += std::ranges::any_of(holes_, [&](const auto& hole) {
        return hole.first <= sequence && sequence < hole.second;
      });
      continue;
    }
    if (sequence > appender_.cursor()) {
      if (holes_.size() == kMaxHoles) holes_.pop_front();
      holes_.emplace_back(appender_.cursor(), sequence);
      appender_.skip_to(sequence);
      before_batches_ = false;
    }
    describe(request.resources()[record->resource], *record);
    add(request, *record);
  }
  if (appender_.cursor() > before) {
    appender_.commit(appender_.ended() ? 0 : appender_.latest_ns());
    appender_.begin_sync();
    unsynced_ = true;
  }
  return too_late;
}

void Stream::describe(const Resource& resource, const Record& record) {
  journal::State& state = appender_.state();
  state.rank = resource.rank;
  state.flags = resource.child ? state.flags | kChild : state.flags & ~kChild;
  if (record.steps_given) state.flags |= kStepsGiven;
  if (record.event.step != kNoStep && record.name == "BATCH_START") {
    // HyperPod's wire has no flag. A recorder that counts for itself begins at 0.
    const bool resumed = record.hyperpod && before_batches_ && record.event.step > 0;
    if (!record.sequence || resumed) state.flags |= kStepsGiven;
    before_batches_ = false;
  }
  Losses losses = record.losses;
  if (record.bad_step) losses[kBadSteps] = ++bad_steps_;
  for (size_t i = 0; i < kLossCount; ++i) state.losses[i] = std::max(state.losses[i], losses[i]);
}

void Stream::add(const Request& request, const Record& record) {
  AttributeBuilder builder;
  for (const Pair& pair : request.pairs(record.attributes)) {
    const std::optional<NameId> key = appender_.key(pair.key);
    if (!key || !add_value(builder, *key, pair.value)) ++appender_.state().losses[kBadAttributes];
  }
  appender_.add(record.name, record.event, builder);
}

void Stream::sync() {
  if (!ours_) return;
  if (std::exchange(unsynced_, false)) appender_.sync();
  if (!synced_segment_ || appender_.segment() > *synced_segment_) sync_new_files();
}

// The appender syncs only the segment that it ended in, and no directory. And what a new one finds
// may never have been synced, though it now makes a resend look stored.
void Stream::sync_new_files() {
  const std::vector<uint64_t> numbers = journal::list_segments(path_);
  if (numbers.empty()) return;
  for (const uint64_t number : numbers) {
    if (number >= synced_segment_.value_or(0)) sync_path(journal::segment_path(path_, number));
  }
  if (const std::string totals = journal::totals_path(path_); access(totals.c_str(), F_OK) == 0) {
    sync_path(totals);
  }
  for (const char* up : {"", "/..", "/../..", "/../../.."}) sync_path(path_ + up);
  synced_segment_ = numbers.back();
}

uint64_t store(const Request& request, std::span<const StreamBatch> batches) {
  // All are on their way to the disk before any is waited for, so that they share the wait.
  uint64_t too_late = 0;
  for (const StreamBatch& batch : batches) too_late += batch.stream->write(request, batch.ranges);
  for (const StreamBatch& batch : batches) batch.stream->sync();
  return too_late;
}

}  // namespace stepring::receive
