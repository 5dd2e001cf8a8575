#include "ring/writer.h"

#include <stdexcept>

namespace stepring::ring {
namespace {

// Ordinary records leave this much of each block, so that a lane that meets a full ring can still
// end 32 spans without needing another block.
constexpr size_t kMarginBytes = 512;

}  // namespace

Writer::Writer(std::span<char> memory, const Description& description, std::function<void()> wake)
    : layout_(memory.data(), memory.size()),
      wake_(std::move(wake)),
      lanes_(new Lane[layout_.lane_count]) {
  const size_t blocks = layout_.block_count;
  reach_ = {blocks - 4 - layout_.lane_count / 8, blocks - 3, blocks - 1, blocks};
  Header& shared = header();
  const std::string about = encode_about(description.about);
  if (about.size() > kMaxAboutBytes) throw std::length_error("resource attributes exceed 24 KiB");
  if (description.run_path.size() >= sizeof shared.run_path) {
    throw std::length_error("the run directory's path is too long");
  }
  put_bytes(layout_.about, about);
  put_bytes(shared.run_path, description.run_path);
  shared.about_size = about.size();
  shared.wall_offset_ns = wall_offset_ns();
  shared.max_journal_bytes = description.max_journal_bytes;
  shared.mount_namespace = mount_namespace();
  shared.rank = description.rank;
  shared.flags = description.flags;
  shared.alive_at = monotonic_ns();
  for (size_t i = 0; i < layout_.lane_count; ++i) {
    lanes_[i].head_ = &shared.heads[i].position;
    lanes_[i].position_ = description.first_position;
    shared.heads[i].position = description.first_position;
    shared.tails[i].position = description.first_position;
    shared.progress[0].lanes[i].tail = description.first_position;
  }
  cycle_counter_is_trusted();  // reads a file the first time, which no event should pay for
  shared.magic.store(kMagic, std::memory_order_release);  // pairs with Reader::holds_ring
}

Lane* Writer::acquire_lane() {
  for (size_t i = 1; i < layout_.lane_count; ++i) {
    // Pairs with release_lane.
    if (!lanes_[i].taken_.exchange(true, std::memory_order_acquire)) return &lanes_[i];
  }
  return nullptr;
}

void Writer::release_lane(Lane& lane) {
  lane.taken_.store(false, std::memory_order_release);  // pairs with acquire_lane
}

std::string Writer::latest_records(size_t lane) const {
  // Pairs with Lane::publish.
  const uint64_t last = header().heads[lane].position.load(std::memory_order_acquire) - 1;
  for (size_t block = 0; block < layout_.block_count; ++block) {
    if (layout_.tags[block].load(std::memory_order_relaxed) != block_tag(lane, last)) continue;
    return {layout_.blocks + block * kBlockBytes, last - block_start(last) + 1};
  }
  return {};
}

bool Writer::write(Lane& lane, uint64_t word, std::string_view attributes, Urgency urgency,
                   int64_t since_ns) {
  const bool new_track = lane.track_ != lane.written_track_;
  const size_t size = record_size(attributes.size()) + (new_track ? kRecordBytes : 0);
  const size_t needed = size + (urgency == Urgency::kOrdinary ? kMarginBytes : 0);
  const bool fits =
      static_cast<size_t>(lane.block_end_ - lane.next_) >= needed && urgency >= lane.block_urgency_;
  if (!fits && !next_block(lane, urgency)) return false;

  char* out = lane.next_;
  if (new_track) {
    out = put_fixed(put_fixed(out, lane.track_), kTrackWord);
    lane.written_track_ = lane.track_;
  }
  out = put_fixed(out, since_ns != 0 ? lane.clock_.backdate(since_ns) : lane.clock_.now());
  if (attributes.empty()) {
    put_fixed(out, word);
  } else {
    out = put_fixed(out, word | kHasAttributes);
    put_bytes(put_fixed(out, static_cast<uint16_t>(attributes.size())), attributes);
  }
  lane.publish(lane.next_, size);
  const bool ordinary = lane.block_urgency_ == Urgency::kOrdinary;
  lane.limit_ = ordinary ? lane.block_end_ - kMarginBytes : nullptr;
  return true;
}

bool Writer::next_block(Lane& lane, Urgency urgency) {
  const auto unused = static_cast<size_t>(lane.block_end_ - lane.next_);
  const uint64_t tag =
      block_tag(static_cast<size_t>(&lane - lanes_.get()), lane.position_ + unused);

  std::optional<size_t> block = claim_ordinary(tag);
  for (size_t i = reach_[0]; !block && i < reach_[static_cast<size_t>(urgency)]; ++i) {
    if (try_claim(i, tag)) block = i;
  }
  if (!block) return false;

  if (unused != 0) put_fixed(lane.next_ + sizeof(int64_t), kPaddingWord);
  lane.position_ += unused;
  lane.next_ = layout_.blocks + *block * kBlockBytes;
  lane.block_end_ = lane.next_ + kBlockBytes;
  lane.block_urgency_ =
      static_cast<Urgency>(std::upper_bound(reach_.begin(), reach_.end(), *block) - reach_.begin());
  return true;
}

std::optional<size_t> Writer::claim_ordinary(uint64_t tag) {
  // Pairs with Reader::release. While nothing has been released, a full ring needs no search.
  const uint64_t releases = header().releases.load(std::memory_order_acquire);
  if (releases == full_at_release_.load(std::memory_order_relaxed)) return std::nullopt;

  const size_t first = next_block_.load(std::memory_order_relaxed);
  for (size_t i = 0; i < reach_[0]; ++i) {
    const size_t block = (first + i) % reach_[0];
    if (!try_claim(block, tag)) continue;
    next_block_.store(block + 1, std::memory_order_relaxed);
    const size_t claims = claims_.fetch_add(1, std::memory_order_relaxed) + 1;
    if (claims % (layout_.block_count / 8) == 0) wake_();
    return block;
  }
  full_at_release_.store(releases, std::memory_order_relaxed);
  wake_();
  return std::nullopt;
}

bool Writer::try_claim(size_t block, uint64_t tag) {
  uint64_t old = layout_.tags[block].load(std::memory_order_relaxed);
  if (old != 0) {
    const size_t owner = (old - 1) % kMaxLanes;
    // Pairs with Reader::release: the flusher has finished with all that lies before the tail.
    const uint64_t tail = header().tails[owner].position.load(std::memory_order_acquire);
    if (static_cast<int64_t>(tail - (block_start(old) + kBlockBytes)) < 0) return false;
  }
  // The store to `head` that follows publishes the tag.
  return layout_.tags[block].compare_exchange_strong(old, tag, std::memory_order_relaxed);
}

void Writer::publish_names(const Names& names) {
  char* out = layout_.names + header().names_size.load(std::memory_order_relaxed);
  for (; next_name_ < names.end(); ++next_name_) {
    const std::string_view text = names[next_name_];
    if (out + 1 + text.size() > layout_.names + kNamesBytes) break;
    out = put_bytes(put_fixed(out, static_cast<uint8_t>(text.size())), text);
  }
  // Pairs with Reader::read_names.
  header().names_size.store(static_cast<uint32_t>(out - layout_.names), std::memory_order_release);
}

uint64_t Writer::recorded() const {
  uint64_t total = 0;
  for (size_t i = 0; i < layout_.lane_count; ++i) {
    total += lanes_[i].recorded();
  }
  return total;
}

}  // namespace stepring::ring
