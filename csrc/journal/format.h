// The journal, version 2. This is its specification. Every later release reads it.
//
//   <run>/journal/<stream>/<number>.seg
//
// A stream is all that one process recorded; its name is hex digits. It has one writer at a time,
// so nodes need no locks between them. Its segments, numbered in 8 decimal digits, are only ever
// appended to, and once a later one exists an earlier one is final. A segment is a series of
// chunks, of which the first is an About chunk.
//
//   chunk:  ChunkHeader | payload
//
// Each Events chunk can be read with nothing else: it defines the names it uses and has its own
// time base. So a damaged chunk costs only itself, a reader can follow a file as it grows, and old
// segments can be removed to bound the size. A reader finds its way past damage by the magic number
// and the two checksums, and skips chunks of a type that it does not know.
//
// About payload (varints unless noted):
//   trimmed_before    events before this number may have been removed on purpose
//   about             the rest; see base/about.h
//
// Events payload:
//   first             the number of the first event. A stream's events count from 0, with no gaps
//   count             of events; 0 in a chunk that only shows that the process is alive
//   written_ns: i64   when the chunk was made
//   skew_ms: zigzag   how far the wall clock has been stepped since the process began
//   rank, flags       as now known (ProcessFlag); the latest chunk's hold for the whole process
//   n, n losses       running totals, in the order of Loss
//   records           to the end
//
// Times are nanoseconds since 1970 by the wall clock as it stood when the process began, and follow
// the monotonic clock from there: stepping the wall clock changes no duration.
//
// A record begins with one byte:
//   bits 0-1  Kind
//   bits 2-3  Status
//   bits 4-5  StepCode
//   bit  6    kHasAttributes
//   bit  7    kHasSpanId
// then: name; zigzag time since the previous event's (the first: since written_ns); if
// StepCode::kOther, the zigzag change from the previous step (at first 0); if kHasSpanId, 8 bytes;
// if kHasAttributes, a size and the bytes of base/attributes.h. A plain event takes 3 to 7 bytes.
//
// A sample has no status, which frees two first bytes:
//   kDefineName   id, size, UTF-8. Ids from name::kFirstUser need one, and keep one meaning.
//   kSetTrack     the Track of the events that follow (at first 0)
//
// Before segments are removed, what they add up to is stored in <stream>/totals, as Totals chunks:
// see journal/totals_format.h. They alone differ from version 1, so other chunks still bear that.
//
// When events cannot be written, or may not have been, an empty file says so. It needs no room:
//
//   <run>/journal/<stream>.<count>.unsaved<ring directory, if it fits, with % for each slash>
//
// The process has recorded or dropped at least `count` events. Those that the stream does not
// account for are unsaved, so a note that is out of date counts for nothing.
#pragma once

#include <cstdint>
#include <string>

#include "base/event.h"

namespace stepring::journal {

inline constexpr uint32_t kChunkMagic = 0x4a'52'53'f7;  // f7 never occurs in UTF-8
inline constexpr uint8_t kVersion = 2;
inline constexpr size_t kTargetPayloadBytes = 48 << 10;
inline constexpr size_t kMaxPayloadBytes = 96 << 10;

enum class ChunkType : uint8_t { kAbout = 1, kEvents = 2, kTotals = 3 };

struct ChunkHeader {
  uint32_t magic;
  uint32_t payload_crc;  // CRC-32C
  uint32_t payload_size;
  ChunkType type;
  uint8_t version;
  uint16_t header_crc;  // the low half of the CRC-32C of the 14 bytes before it
};
static_assert(sizeof(ChunkHeader) == 16);

enum class StepCode : uint8_t { kNone, kSame, kNext, kOther };

inline constexpr uint8_t kHasAttributes = 1 << 6;
inline constexpr uint8_t kHasSpanId = 1 << 7;
inline constexpr uint8_t kDefineName = static_cast<uint8_t>(Kind::kSample) | 1 << 2;
inline constexpr uint8_t kSetTrack = static_cast<uint8_t>(Kind::kSample) | 2 << 2;

// The part of an Events chunk that describes the process.
struct State {
  int64_t written_ns = 0;
  int64_t skew_ms = 0;
  uint32_t rank = 0;
  uint32_t flags = 0;
  Losses losses{};

  bool same_facts(const State& other) const {
    return rank == other.rank && flags == other.flags && losses == other.losses;
  }
};

inline std::string stream_path(const std::string& run_path, const std::string& stream) {
  return run_path + "/journal/" + stream;
}

inline std::string totals_path(const std::string& stream_path) { return stream_path + "/totals"; }

inline std::string segment_path(const std::string& stream_path, uint64_t number) {
  const std::string digits = std::to_string(number);
  return stream_path + "/" + std::string(digits.size() < 8 ? 8 - digits.size() : 0, '0') + digits +
         ".seg";
}

}  // namespace stepring::journal
