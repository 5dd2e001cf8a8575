#include "ring/reader.h"

namespace stepring::ring {

bool Reader::holds_ring(std::span<char> memory) {
  if (memory.size() < kMinRingBytes || memory.size() > kMaxRingBytes) return false;
  // Pairs with the Writer's constructor.
  return reinterpret_cast<Header*>(memory.data())->magic.load(std::memory_order_acquire) == kMagic;
}

Reader::Reader(std::span<char> memory)
    : layout_(memory.data(), memory.size()), phase_(header().phase) {
  progress_ = header().progress[phase_ / 2 % 2];
  release();  // the last flusher may have died between its commit and this
}

About Reader::about() const {
  const std::string copy(layout_.about, std::min<uint64_t>(header().about_size, kMaxAboutBytes));
  return decode_about(copy).value_or(About{});
}

std::string Reader::run_path() const {
  const std::string copy(header().run_path, sizeof header().run_path);
  return copy.substr(0, copy.find('\0'));
}

// Heads are read twice. If an event is seen at the first look, every event published before it, in
// any lane, is seen at the second, so stopping at the first look's heads keeps them in order.
void Reader::look() {
  uint64_t settled[kMaxLanes];
  for (size_t lane = 0; lane < layout_.lane_count; ++lane) {
    settled[lane] = header().heads[lane].position.load(std::memory_order_acquire);
  }
  unread_.clear();
  for (size_t lane = 0; lane < layout_.lane_count; ++lane) {
    // Pairs with Lane::publish.
    const uint64_t head = header().heads[lane].position.load(std::memory_order_acquire);
    uint64_t& tail = progress_.lanes[lane].tail;
    if (head == tail) continue;
    if (head - tail > layout_.block_count * kBlockBytes || (head | tail) % kRecordBytes != 0) {
      ++progress_.damaged;
      tail = head;
      continue;
    }
    Unread unread{.lane = lane, .settled = settled[lane], .head = head};
    if (peek(unread)) unread_.push_back(unread);
  }
  read_names();
}

void Reader::read_names() {
  // Pairs with Writer::publish_names.
  const size_t size =
      std::min<size_t>(header().names_size.load(std::memory_order_acquire), kNamesBytes);
  if (size <= names_read_) return;
  const std::string copy(layout_.names + names_read_, size - names_read_);
  // A name that fails stays unknown, and the events that use it count as damage.
  for (ByteReader in(copy); !in.done(); ++next_name_) {
    names_.define(next_name_, in.bytes(in.fixed<uint8_t>()));
    names_read_ = size - in.rest().size();  // only now, in case memory runs out
  }
}

bool Reader::seek_event(Unread& unread) {
  auto& lane = progress_.lanes[unread.lane];
  while (lane.tail != unread.head) {
    if (unread.block == nullptr || unread.block_position != block_start(lane.tail)) {
      unread.block_position = block_start(lane.tail);
      unread.block = find_block(unread.lane, lane.tail);
    }
    if (unread.block == nullptr) {
      ++progress_.damaged;
      lane.tail = unread.head;  // a search for each later block as well could take very long
      break;
    }
    const uint64_t offset = lane.tail - unread.block_position;
    unread.time = load<int64_t>(unread.block + offset);
    unread.word = load<uint64_t>(unread.block + offset + sizeof(int64_t));
    if ((unread.word & kControlBits) == 0) return true;
    if (unread.word == kTrackWord) {
      lane.track = static_cast<Track>(unread.time);
      lane.tail += kRecordBytes;
    } else if (unread.word == kPaddingWord && kBlockBytes - offset <= unread.head - lane.tail) {
      lane.tail += kBlockBytes - offset;
    } else {
      skip_damage(unread);
    }
  }
  return false;
}

bool Reader::read_attributes(const Unread& unread, Event& event) {
  const uint64_t tail = progress_.lanes[unread.lane].tail;
  const uint64_t offset = tail - unread.block_position;
  const uint64_t room = std::min(kBlockBytes - offset, unread.head - tail);
  if (room <= kRecordBytes) return false;
  const char* const at = unread.block + offset + kRecordBytes;
  const size_t size = load<uint16_t>(at);
  if (size == 0 || record_size(size) > room) return false;
  attributes_.assign(at + sizeof(uint16_t), size);
  event.attributes = attributes_;
  return valid_attributes(attributes_, names_);
}

// The next place where a record is certain to begin is the next block, or the head.
void Reader::skip_damage(const Unread& unread) {
  uint64_t& tail = progress_.lanes[unread.lane].tail;
  tail += std::min(block_start(tail) + kBlockBytes - tail, unread.head - tail);
  ++progress_.damaged;
}

// Blocks are claimed in rotation, so the search nearly always ends at once.
const char* Reader::find_block(size_t lane, uint64_t position) {
  const uint64_t tag = block_tag(lane, position);
  for (size_t i = 0; i < layout_.block_count; ++i) {
    const size_t block = (last_block_ + i) % layout_.block_count;
    if (layout_.tags[block].load(std::memory_order_relaxed) != tag) continue;
    last_block_ = block;
    return layout_.blocks + block * kBlockBytes;
  }
  return nullptr;
}

void Reader::stage() {
  header().progress[(phase_ / 2 + 1) % 2] = progress_;
  header().phase = phase_ |= 1;
}

bool Reader::resume_staged() {
  if (phase_ % 2 == 0) return false;
  progress_ = header().progress[(phase_ / 2 + 1) % 2];
  return true;
}

void Reader::commit() {
  header().phase = ++phase_;
  release();
}

void Reader::roll_back() {
  header().phase = phase_ &= ~uint64_t{1};
  rewind();
}

std::vector<std::span<const char>> Reader::parts_in_use() const {
  std::vector<std::span<const char>> parts{
      {layout_.about - Layout::kAboutAt,
       Layout::kAboutAt + std::min<size_t>(header().about_size, kMaxAboutBytes)},
      {layout_.names, std::min<size_t>(header().names_size, kNamesBytes)},
      {layout_.names + kNamesBytes, layout_.blocks}};
  for (size_t block = 0; block < layout_.block_count; ++block) {
    const uint64_t tag = layout_.tags[block];
    const size_t lane = (tag - 1) % kMaxLanes;
    const auto address = [&](uint64_t position) {
      const auto offset = static_cast<int64_t>(position - block_start(tag));
      return layout_.blocks + block * kBlockBytes + std::clamp<int64_t>(offset, 0, kBlockBytes);
    };
    const char* const tail = address(progress_.lanes[lane].tail);
    const char* const head = address(header().heads[lane].position);
    if (tag != 0 && tail < head) parts.emplace_back(tail, head);
  }
  return parts;
}

void Reader::release() {
  for (size_t lane = 0; lane < layout_.lane_count; ++lane) {
    // Pairs with Writer::try_claim.
    header().tails[lane].position.store(progress_.lanes[lane].tail, std::memory_order_release);
  }
  header().releases.fetch_add(1, std::memory_order_release);  // pairs with claim_ordinary
  header().journalled = progress_.events;
}

}  // namespace stepring::ring
