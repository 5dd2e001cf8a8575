// Frozen: this describes files that exist. Version 1 is zigzag varints with no tags, in which text
// and lists begin with their size, and an optional with 0 or 1. A message's nth part became the
// field n of its namesake in journal/totals_format.h.
#include "spans/totals_v1.h"

#include "base/wire.h"

namespace stepring::spans {
namespace {

// Reads one part, and appends it as the field `number`.
using Part = void (*)(ByteReader& in, uint32_t number, std::string& out);

void scalar(ByteReader& in, uint32_t number, std::string& out) {
  protobuf::append_number(out, number, in.varint());
}

void text(ByteReader& in, uint32_t number, std::string& out) {
  protobuf::append_bytes(out, number, in.sized());
}

uint64_t read_count(ByteReader& in) {
  const auto count = static_cast<uint64_t>(unzigzag(in.varint()));
  if (count > in.rest().size()) in.fail();
  return in.ok() ? count : 0;
}

// So many numbers, or a list of groups of so many.
template <uint64_t kNumbers, bool kList = false>
void packed(ByteReader& in, uint32_t number, std::string& out) {
  std::string bytes;
  for (uint64_t left = kNumbers * (kList ? read_count(in) : 1); left > 0; --left) {
    append_varint(bytes, in.varint());
  }
  protobuf::append_bytes(out, number, bytes);
}

// Also for an optional.
template <Part kEach>
void list(ByteReader& in, uint32_t number, std::string& out) {
  for (uint64_t left = read_count(in); left > 0 && in.ok(); --left) kEach(in, number, out);
}

template <Part... kParts>
void message(ByteReader& in, uint32_t number, std::string& out) {
  std::string fields;
  uint32_t next = 1;
  (kParts(in, next++, fields), ...);
  number == 0 ? void(out = fields) : protobuf::append_bytes(out, number, fields);
}

// One that was stored as text.
template <Part kMessage>
void sized(ByteReader& in, uint32_t number, std::string& out) {
  ByteReader inner(in.sized());
  kMessage(inner, number, out);
  if (!inner.ok() || !inner.done()) in.fail();
}

constexpr Part N = scalar;
constexpr Part kNumbers = packed<1, true>;
constexpr Part kPairs = packed<2, true>;

constexpr Part kReader = message<list<N>, N, N, N, N, kPairs, list<text>>;
constexpr Part kSpan = message<N, N, N, N, N, N, N, N, N, N, text>;
constexpr Part kStack = message<list<kSpan>>;
constexpr Part kBackground = message<kSpan, N>;
constexpr Part kAborted = message<N, N, N>;
constexpr Part kPass =
    message<kReader, N, N, list<message<N, kStack>>, list<kBackground>, list<kAborted>, N, N, N, N>;

constexpr Part kDurations = message<N, N, N, N, kNumbers>;
constexpr Part kNameTotals = message<kDurations, packed<4>, N>;
constexpr Part kMoment = message<N, N, N, text, kNumbers>;
constexpr Part kSummary = message<kPass, list<N>, N, N, N, list<N>, list<kNameTotals>,
                                  list<kMoment>, list<kMoment>, N, packed<8>>;

constexpr Part kTally = message<N, N, N, N, N>;
constexpr Part kRedo = message<N, N, kTally>;
constexpr Part kFirstBatch = message<N, N, N>;
constexpr Part kSteps = message<kPairs>;
constexpr Part kTimeline =
    message<kPass, list<kRedo>, N, packed<5>, list<message<N, packed<5>>>, list<kFirstBatch>, N, N,
            N, N, N, N, kTally, kTally, kTally, kSteps, kDurations>;

constexpr Part kExtent = message<N, N, N, N, N, N>;
constexpr Part kTotals = message<kExtent, sized<kSummary>, sized<kTimeline>>;

}  // namespace

std::optional<std::string> upgrade_totals(std::string_view version_1_untrusted) {
  ByteReader in(version_1_untrusted);
  std::string out;
  kTotals(in, /*number=*/0, out);  // the outermost has no tag
  return in.ok() && in.done() ? std::optional(out) : std::nullopt;
}

}  // namespace stepring::spans
