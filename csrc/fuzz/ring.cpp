// Fuzzes the ring's reader. The input is a series of commands that drive a real writer, overwrite
// parts of its ring, and drain it as a flusher would.
#include "fuzz/target.h"
#include "journal/chunk.h"
#include "ring/reader.h"
#include "ring/writer.h"

namespace stepring::fuzz {
namespace {

enum Op : uint8_t { kWrite, kWriteText, kSwitch, kName, kDrain, kOverwrite, kNudge, kOpCount };
enum Part : uint8_t { kHeader, kHeads, kProgress, kAbout, kNames, kTags, kBlocks, kPartCount };
enum Ending : uint8_t { kCommit, kRollBack, kDieWritten, kDieUnwritten, kEndingCount };

struct Command {
  uint8_t op;
  uint8_t what;
  uint16_t where;
  uint32_t amount;
  uint64_t value;
};

// Slow inputs would find no more than quick ones.
constexpr size_t kMaxCommands = 96;

uint64_t fold(uint64_t digest, const Event& event, const Names& names) {
  const std::hash<std::string_view> hash;
  const Status status = event.kind == Kind::kSample ? Status::kOk : event.status;
  for (const uint64_t field :
       {static_cast<uint64_t>(event.time_ns), event.track,
        ring::event_word(event.kind, status, event.name, event.step),
        uint64_t{hash(names[event.name])}, uint64_t{hash(event.attributes)}}) {
    digest = digest * 0x100000001b3 + field;
  }
  return digest;
}

class Trial {
 public:
  Trial(std::span<char> memory, uint64_t first_position)
      : memory_(memory),
        layout_(memory.data(), memory.size()),
        writer_(memory, describe(first_position), [] {}),
        lanes_{&writer_.shared_lane(), writer_.acquire_lane(), writer_.acquire_lane()},
        lane_(lanes_[0]),
        reader_(memory) {}

  void obey(const Command& command) {
    switch (command.op % kOpCount) {
      case kWrite:
        return write(command, {}, 1 + command.where % 64);
      case kWriteText: {
        AttributeBuilder attributes;
        attributes.add_integer(name::kGlobalStep, command.amount);
        attributes.add_text(name_for(command.what), std::string(command.where % 9000, 'x'));
        return write(command, attributes.bytes(), 1 + command.where / 9000);
      }
      case kSwitch:
        lane_ = lanes_[command.what % lanes_.size()];
        return lane_->set_track(command.value);
      case kName:
        names_.intern(std::string(1 + command.where % kMaxNameBytes, 'n'), false);
        return writer_.publish_names(names_.names());
      case kDrain:
        return void(drain(command.what % kEndingCount, 1 + uint64_t{command.where}));
      case kOverwrite:
        return damage(command, [&](char* at) {
          std::memcpy(at, &command.value, std::min<size_t>(1 + command.where % 8, 8));
        });
      default:  // cursors and tags that are nearly right get furthest
        return damage(command,
                      [&](char* at) { put_fixed(at, load<uint64_t>(at) + command.value); });
    }
  }

  void finish() {
    REQUIRE(encode_about(reader_.about()).size() <= kMaxAboutBytes);
    REQUIRE(reader_.run_path().size() <= sizeof layout_.header->run_path);
    while (drain(kCommit, UINT64_MAX)) {
    }
    if (damaged_) return;
    REQUIRE(reader_.progress().events == written_);
    REQUIRE(reader_.progress().damaged == 0);
  }

 private:
  static ring::Description describe(uint64_t first_position) {
    ring::Description description;
    description.run_path = "/run";
    description.about = {{"host.name", "n\xc5\x93ud"}, {"process.pid", "7"}};
    description.first_position = first_position;
    return description;
  }

  NameId name_for(uint64_t choice) const {
    const auto id = static_cast<NameId>(choice % 64);
    return names_.names().knows(id) ? id : id % name::kBuiltInCount;
  }

  void write(const Command& command, std::string_view attributes, int times) {
    const uint64_t word =
        ring::event_word(ring::kind_of(command.value), ring::status_of(command.value),
                         name_for(ring::name_of(command.value)), ring::step_of(command.value));
    const auto urgency = static_cast<ring::Urgency>(command.what % 4);
    // Backdated to before any real clock's reading, so that an input always does the same.
    const int64_t time = 1 + command.amount % 1024;
    for (int i = 0; i < times; ++i) {
      written_ += writer_.write(*lane_, word, attributes, urgency, time + i);
    }
  }

  std::span<char> part(int which) const {
    const auto bytes = [](auto* start, size_t count) {
      return std::span(reinterpret_cast<char*>(start), count * sizeof *start);
    };
    switch (which) {
      case kHeader:
        return bytes(layout_.header, 1);
      case kHeads:
        return bytes(layout_.header->heads, lanes_.size() + 1);
      case kProgress:
        return bytes(layout_.header->progress, 2);
      case kAbout:
        return {layout_.about, kMaxAboutBytes};
      case kNames:
        return {layout_.names, ring::kNamesBytes};
      case kTags:
        return bytes(layout_.tags, layout_.block_count);
      default:
        return {layout_.blocks, layout_.block_count * ring::kBlockBytes};
    }
  }

  template <typename Change>
  void damage(const Command& command, Change&& change) {
    const std::span<char> bytes = part(command.what % kPartCount);
    change(&bytes[command.amount % (bytes.size() - 7)]);
    damaged_ = true;
  }

  // Takes one chunk of at most `limit` events. True if there may be more.
  bool drain(int ending, uint64_t limit) {
    static journal::ChunkEncoder encoder;
    encoder.begin(0);
    uint64_t digest = 0;
    const bool more = reader_.read([&](const Event& event) {
      digest = fold(digest, event, reader_.names());
      encoder.add(event, reader_.names());
      return !encoder.full() && encoder.count() < limit;
    });
    require_decodes(encoder.finish(0, {}), encoder.count(), digest);

    reader_.progress().events += encoder.count();
    reader_.stage();
    if (ending == kDieWritten || ending == kDieUnwritten) {
      reader_ = ring::Reader(memory_);
      REQUIRE(reader_.resume_staged());
    }
    if (ending == kCommit || ending == kDieWritten) {
      reader_.commit();
    } else {
      reader_.roll_back();
    }
    return more;
  }

  static void require_decodes(std::string_view chunk, uint64_t count, uint64_t digest) {
    REQUIRE(journal::parse_chunk_header(chunk).has_value());
    journal::ChunkDecoder decoder(chunk.substr(sizeof(journal::ChunkHeader)));
    REQUIRE(decoder.ok());
    Names names;
    uint64_t decoded = 0;
    const auto visit = [&](const Event& event) { decoded = fold(decoded, event, names); };
    REQUIRE(decoder.decode(names, visit) == count);
    REQUIRE(decoded == digest);
  }

  std::span<char> memory_;
  ring::Layout layout_;
  ring::Writer writer_;
  std::array<ring::Lane*, 3> lanes_;
  ring::Lane* lane_;
  ring::Reader reader_;
  NameIndex names_;
  uint64_t written_ = 0;
  bool damaged_ = false;
};

std::string script(const std::vector<Command>& commands) {
  return {reinterpret_cast<const char*>(commands.data()), commands.size() * sizeof(Command)};
}

}  // namespace

std::vector<std::string> seeds() {
  const uint64_t batch = ring::event_word(Kind::kStart, Status::kOk, name::kBatch, 5);
  const uint64_t own = ring::event_word(Kind::kEnd, Status::kFailed, name::kFirstUser, kNoStep);
  const std::string fill = script({{kName, 0, 9, 0, 0},
                                   {kWriteText, name::kFirstUser, 20, 1, own},
                                   {kWrite, 0, 8, 2, batch},
                                   {kSwitch, 1, 0, 0, 77},
                                   {kWriteText, name::kOutcome, 17'000, 3, batch},
                                   {kWrite, 1, 3, 4, own}});
  std::string full;
  for (int i = 0; i < 14; ++i) full += script({{kWriteText, 0, 62'000, 0, batch}});

  std::vector<std::string> all;
  for (uint8_t ending = 0; ending < kEndingCount; ++ending) {
    const std::string drain = script({{kDrain, ending, 6, 0, 0}});
    // The first byte chooses where the lanes begin.
    const std::string begun = std::string(1, static_cast<char>(ending)) + fill;
    all.push_back(begun + drain + (ending == kCommit ? full + drain : "") + fill);
    for (uint8_t part = 0; part < kPartCount; ++part) {
      const uint8_t op = ending % 2 == 0 ? kOverwrite : kNudge;
      all.push_back(begun + script({{op, part, 7, 8u * (ending / 2), 16}}) + drain + fill);
    }
  }
  return all;
}

void run(std::string_view input) {
  // A global of its own, so that the sanitizer guards both its ends.
  alignas(64) static char memory[ring::kMinRingBytes];
  std::memset(memory, 0, sizeof memory);
  ByteReader in(input);
  // Up to three blocks before positions wrap.
  Trial trial(memory, 0 - in.fixed<uint8_t>() % 4u * ring::kBlockBytes);
  for (size_t i = 0; i < kMaxCommands && !in.done(); ++i) trial.obey(in.fixed<Command>());
  trial.finish();
}

}  // namespace stepring::fuzz
