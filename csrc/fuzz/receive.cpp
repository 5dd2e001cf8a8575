// The input is the body of an OTLP request. Whatever the server takes, a reader must get back.
#include "fuzz/target.h"
#include "journal/reader.h"
#include "receive/schema.h"
#include "receive/stream.h"
#include "tests/support/requests.h"
#include "tests/support/scratch.h"

namespace stepring::fuzz {
namespace {

using namespace receive;
using namespace tests;

// Writes the records, twice over if they are numbered, and reads them back.
void check_stretch(const Request& request, const Stretch& stretch) {
  const Scratch scratch;
  Stream stream(scratch.path(), "0a", {{kReceived, "fuzz"}}, 1 << 30);
  REQUIRE(stream.write(request, {&stretch.records, 1}) == 0);
  if (stretch.origin.numbered) REQUIRE(stream.write(request, {&stretch.records, 1}) == 0);

  std::map<uint64_t, int64_t> expected, found;  // times, by number
  for (size_t i = stretch.records.first; i < stretch.records.second; ++i) {
    const Record& record = request.records()[i];
    expected.emplace(record.sequence.value_or(expected.size()), record.event.time_ns);
  }
  struct {
    std::map<uint64_t, int64_t>& times;
    void on_chunk() {}
    void on_gap() {}
    void on_event(const Event& event) {
      REQUIRE(times.emplace(event.sequence, event.time_ns).second);
    }
  } visitor{found};
  for (journal::Reader reader(scratch.path(), "0a"); reader.read(visitor);) {
  }
  REQUIRE(found == expected);
}

}  // namespace

std::vector<std::string> seeds() {
  const std::string step = integer_pair(6, "stepring.step", 7) + text_pair(6, "global_step", "7.0");
  const std::string ids = text_pair(6, "job_name", "job") + text_pair(6, "trace_id", "ab") +
                          text_pair(6, "span_id", "00000000000000aB");
  const std::string list = sized(6, sized(1, "list") + sized(2, sized(5, sized(1, sized(1, "é")))));
  const std::string end = text_pair(6, "stepring.status", "failed") + sized(10, "12345678") +
                          integer_pair(6, "stepring.state.dropped", 2) +
                          integer_pair(6, "thread.id", 9);
  const std::string batch =
      log_record("BATCH_START", 0, step + ids) + log_record("BATCH_END", 1, end);
  return {logs_request(batch), logs_request(batch, ""),
          logs_request(log_record("NOTE", 5, list + "\x7b\x08\x01\x7c") + log_record("X", 2)) +
              logs_request(log_record("PROCESS_END", 0), "0b")};
}

void run(std::string_view input) {
  is_traces_request(input);
  if (!is_logs_request(input)) return;
  const Request request(input, input.size());
  size_t next = 0;
  for (const Stretch& stretch : request.stretches()) {
    REQUIRE(stretch.records.first == std::exchange(next, stretch.records.second));
    check_stretch(request, stretch);
  }
  REQUIRE(next == request.records().size());
  for (const Resource& resource : request.resources()) {
    for (const Pair& pair : request.pairs(resource.attributes)) REQUIRE(is_utf8(pair.key));
  }
}

}  // namespace stepring::fuzz
