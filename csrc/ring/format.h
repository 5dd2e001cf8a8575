// The ring, version 1: one shared-memory file for each writing process. This is its specification.
//
//   stepring-<key>-<stream>.ring, mode 0600
//   +--------+-------+-------+------------+---------+---------+-----
//   | Header | about | names | block tags | block 0 | block 1 | ...
//   +--------+-------+-------+------------+---------+---------+-----
//
// Lanes. Each thread writes to a lane of its own: an endless sequence of bytes, of which
// [tail, head) is unread. Positions are 64-bit and wrap. The writer fills in a record and then
// publishes it by storing `head`, so a writer that is killed never leaves half a record.
//
// Blocks. Each kBlockBytes of a lane lives in one block, which the writer claims by storing a tag
// that names the lane and position. All lanes draw on the same blocks, so one busy thread can use
// nearly all of them. A block is free again once its lane's tail has passed its end; the flusher
// never has to touch a tag, and so has nothing to leave half done.
//
// Records are a multiple of 16 bytes and never cross a block's end:
//
//   event:    time: i64, CLOCK_MONOTONIC ns | word | if kHasAttributes: size: u16, attributes
//   track:    Track                         | kTrackWord    (holds for the lane's later events)
//   padding:  anything                      | kPaddingWord  (the rest of the block is unused)
//
//   word:  bits 0-1 Kind | 2-3 Status | 4 kHasAttributes | 5-7 zero | 8-23 name | 24-63 step + 1
//
// Names. The writer appends `size: u8, UTF-8` for ids from name::kFirstUser up, and publishes
// `names_size` before any record that uses the name.
//
// Exactly once. A Progress says how far both the lanes and the journal have got. With `phase` even,
// progress[phase / 2 % 2] is the truth. The flusher fills in the other one, makes `phase` odd,
// writes the journal, makes `phase` even, and only then moves the tails. Whoever finds `phase` odd
// looks in the journal to see whether that write happened.
//
// Locks are open-file-description locks on bytes of the file: the writer holds kWriterLock for its
// whole life, and whoever drains holds kDrainLock.
//
// Shrinking. If the writer is gone and the journal cannot be written, all that will not be read
// again becomes holes in the file. Nobody may touch those, since that would take memory.
//
// Trust. The writer shares an address space with anything that a training job may load, so the
// reader copies and then validates all that it reads.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/about.h"
#include "base/attributes.h"
#include "base/event.h"

namespace stepring::ring {

inline constexpr uint64_t kMagic = 0x31'676e'6972'7473;  // "string1": the last digit is the version

inline constexpr size_t kBlockBytes = 16 << 10;
inline constexpr size_t kRecordBytes = 16;
inline constexpr size_t kMaxLanes = 64;
inline constexpr size_t kNamesBytes = 120 << 10;
inline constexpr size_t kMinRingBytes = 1 << 20;
inline constexpr size_t kMaxRingBytes = 1 << 30;

inline constexpr int kWriterLock = 0;
inline constexpr int kDrainLock = 1;

inline constexpr uint64_t kHasAttributes = 1 << 4;
inline constexpr uint64_t kControlBits = 7 << 5;
inline constexpr uint64_t kTrackWord = 1 << 5;
inline constexpr uint64_t kPaddingWord = 2 << 5;

constexpr uint64_t event_word(Kind kind, Status status, NameId name, int64_t step) {
  return static_cast<uint64_t>(kind) | static_cast<uint64_t>(status) << 2 | uint64_t{name} << 8 |
         static_cast<uint64_t>(step + 1) << 24;
}
constexpr Kind kind_of(uint64_t word) { return static_cast<Kind>(word & 3); }
constexpr Status status_of(uint64_t word) { return static_cast<Status>(word >> 2 & 3); }
constexpr NameId name_of(uint64_t word) { return word >> 8 & 0xffff; }
constexpr int64_t step_of(uint64_t word) { return static_cast<int64_t>(word >> 24) - 1; }

constexpr size_t record_size(size_t attribute_bytes) {
  return attribute_bytes == 0 ? kRecordBytes : kRecordBytes + ((2 + attribute_bytes + 15) & ~15ul);
}

// A tag is a block's first position in its lane, plus the lane's number plus one. 0 is unused.
constexpr uint64_t block_start(uint64_t position) { return position & ~(kBlockBytes - 1); }
constexpr uint64_t block_tag(size_t lane, uint64_t position) {
  return block_start(position) + lane + 1;
}

struct alignas(64) Cursor {
  std::atomic<uint64_t> position;
};

struct Progress {
  uint64_t events;   // how many are in the journal
  uint64_t damaged;  // see Loss
  uint64_t segment;  // the journal's current file, and its size
  uint64_t segment_bytes;
  int64_t last_time;  // of the latest event
  uint64_t ended;     // whether PROCESS_END or PROCESS_LOST is in the journal
  struct {
    uint64_t tail;
    Track track;
  } lanes[kMaxLanes];
};

struct Header {
  // Set by the writer before `magic`, and never changed.
  std::atomic<uint64_t> magic;
  int64_t wall_offset_ns;  // add it to an event's time to get wall time
  uint64_t max_journal_bytes;
  uint64_t mount_namespace;  // in which `run_path` has its meaning
  uint64_t about_size;
  char run_path[4096];

  // Changed by the writer only.
  alignas(64) std::atomic<uint32_t> life;  // a robust futex: the kernel marks it at death
  std::atomic<uint32_t> rank;
  std::atomic<uint32_t> flags;  // ProcessFlag
  std::atomic<uint32_t> names_size;
  std::atomic<uint32_t> flush_requests;
  std::atomic<int64_t> alive_at;
  std::atomic<uint64_t> losses[kLossCount];
  std::atomic<int64_t> stack_settled_at;  // see StackWatch::settle
  Cursor heads[kMaxLanes];

  // Changed by the holder of kDrainLock only.
  Cursor tails[kMaxLanes];
  alignas(64) std::atomic<uint64_t> phase;
  std::atomic<uint64_t> releases;  // goes up whenever the tails have moved
  std::atomic<uint64_t> journalled;
  std::atomic<uint64_t> exported;
  std::atomic<uint64_t> rejected;
  std::atomic<int64_t> died_at;
  std::atomic<int32_t> journal_error;  // the errno that keeps the journal from being written now
  std::atomic<int32_t> first_journal_error;
  std::atomic<char> export_error[256];
  Progress progress[2];
  std::atomic<uint64_t> noted;       // the count in its note of unsaved events; 0 if it has none
  std::atomic<uint64_t> kept_bytes;  // 0 until it has been shrunk
  std::atomic<uint32_t> unsure;      // whether a write that seemed to succeed may have failed
  std::atomic<int64_t> stack_wanted_at;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);
static_assert(offsetof(Header, life) == 4160 && offsetof(Header, heads) == 4288);
static_assert(offsetof(Header, phase) == 12480 && sizeof(Header) == 14976);
static_assert(record_size(kMaxAttributeBytes) + 2 * kRecordBytes + 512 <= kBlockBytes);
static_assert(NameIndex::kMaxNameText + NameIndex::kTextKeptForKeys + NameIndex::kMaxNames +
                  NameIndex::kKeptForKeys <=
              kNamesBytes);

// Where the parts are. It follows from the file's size alone.
struct Layout {
  static constexpr size_t kAboutAt = 16 << 10;
  static constexpr size_t kNamesAt = kAboutAt + kMaxAboutBytes;
  static constexpr size_t kTagsAt = kNamesAt + kNamesBytes;

  // `size` is from kMinRingBytes to kMaxRingBytes.
  Layout(char* start, size_t size)
      : header(reinterpret_cast<Header*>(start)),
        about(start + kAboutAt),
        names(start + kNamesAt),
        tags(reinterpret_cast<std::atomic<uint64_t>*>(start + kTagsAt)),
        block_count((size - kTagsAt - 64) / (kBlockBytes + sizeof(uint64_t))),
        blocks(start + kTagsAt + (block_count * sizeof(uint64_t) + 63) / 64 * 64),
        lane_count(std::min(kMaxLanes, block_count / 4)) {}

  Header* header;
  char* about;
  char* names;
  std::atomic<uint64_t>* tags;
  size_t block_count;
  char* blocks;
  size_t lane_count;  // an idle lane keeps one block, so lanes are few beside blocks
};

// The hub, stepring-<key>.hub, is where the writers that share a key meet their one flusher.
// Each writer holds kMemberLock shared, and the flusher holds kFlusherLock. The hub is removed only
// by someone who holds both exclusively.
struct HubHeader {
  std::atomic<uint32_t> bell;   // a futex: add one and wake it to have the flusher look now
  std::atomic<uint32_t> joins;  // goes up when there is a new ring
};

inline constexpr int kMemberLock = 0;
inline constexpr int kFlusherLock = 1;

}  // namespace stepring::ring
