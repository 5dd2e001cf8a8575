#include "journal/reader.h"
#include "receive/schema.h"
#include "receive/stream.h"
#include "tests/support/call_faults.h"
#include "tests/support/check.h"
#include "tests/support/requests.h"
#include "tests/support/scratch.h"
#include "tests/support/write_faults.h"

namespace stepring::tests {
namespace {

using namespace receive;

struct Served {
  ~Served() { before_sync = {}; }

  Stream open(const std::string& stream) const {
    return Stream(scratch.path(), stream, {{kReceived, "numbered"}}, 1 << 30);
  }

  // The numbers of the events that a stream holds.
  std::string stored(const std::string& stream) const {
    struct {
      std::string numbers;
      void on_chunk() {}
      void on_gap() {}
      void on_event(const Event& event) { numbers += std::to_string(event.sequence); }
    } visitor;
    for (journal::Reader reader(scratch.path(), stream); reader.read(visitor);) {
    }
    return visitor.numbers;
  }

  Scratch scratch;
};

// Sends the same records to each stream.
uint64_t send(std::vector<Stream*> streams, std::vector<uint64_t> numbers) {
  std::string records;
  for (const uint64_t number : numbers) records += log_record("NOTE", number);
  const std::string bytes = logs_request(records);
  std::vector<StreamBatch> batches;
  for (Stream* stream : streams) batches.push_back({stream, {{0, numbers.size()}}});
  return store(Request(bytes, 100), batches);
}

TEST(records_are_stored_once_and_in_order_and_late_ones_are_counted) {
  Served served;
  Stream stream = served.open("0a");
  CHECK_EQ(send({&stream}, {1, 0, 1, 4}), 0);
  CHECK_EQ(send({&stream}, {1, 2, 3, 4, 5}), 2);
  Stream again = served.open("0a");
  CHECK_EQ(send({&again}, {5, 6}), 0);
  CHECK_EQ(served.stored("0a"), "01456");
}

TEST(every_stream_is_written_before_any_is_synced_and_each_is_synced_once) {
  Served served;
  Stream a = served.open("0a"), b = served.open("0b");
  std::vector<int> synced;
  before_sync = [&](int descriptor) {
    CHECK_EQ(served.stored("0a") + served.stored("0b"), "0101");
    synced.push_back(descriptor);
    return true;
  };
  send({&a, &b}, {0, 1});
  send({&a, &b}, {0, 1});
  CHECK(synced.size() == 2 && synced[0] != synced[1]);
}

TEST(a_failed_write_or_sync_is_an_error_and_the_resend_is_stored_once) {
  for (const bool in_sync : {false, true}) {
    Served served;
    Stream a = served.open("0a"), b = served.open("0b");
    send({&a, &b}, {0});
    {
      std::optional<WriteFault> fault;
      if (in_sync) before_sync = [](int) { return false; };
      if (!in_sync) fault.emplace(Fault::kDiskFullHalfway, 1);  // the second stream's
      CHECK(throws<std::system_error>([&] { send({&a, &b}, {1, 2}); }));
      before_sync = {};
    }
    Stream new_a = served.open("0a"), new_b = served.open("0b");
    send({&new_a, &new_b}, {1, 2});
    CHECK_EQ(served.stored("0a") + served.stored("0b"), "012012");
  }
}

TEST(a_key_that_comes_twice_keeps_its_first_place_and_its_last_value) {
  for (const uint64_t keys : {2u, 40u}) {
    std::string pairs;
    for (uint64_t i = 0; i < 2 * keys; ++i) pairs += integer_pair(6, std::to_string(i % keys), i);
    const std::string bytes = logs_request(log_record("NOTE", 0, pairs));
    const Request request(bytes, 2);
    const std::span<const Pair> kept = request.pairs(request.records().at(0).attributes);
    CHECK_EQ(kept.size(), keys);
    for (uint64_t i = 0; i < keys; ++i) {
      CHECK(kept[i].key == std::to_string(i) && whole(kept[i].value, 100) == keys + i);
    }
  }
}

TEST(a_whole_number_may_come_as_a_float_or_as_digits) {
  using namespace std::literals;
  for (const Value& value : {Value(int64_t{7}), Value(7.0), Value("007"sv), Value("7.0"sv)}) {
    CHECK(whole(value, 7) == 7u && !whole(value, 6));
  }
  for (const Value& value :
       {Value(), Value(true), Value(int64_t{-1}), Value(-0.0), Value(1.5), Value(1e300),
        Value(".0"sv), Value("+7"sv), Value("7 "sv), Value("18446744073709551616"sv)}) {
    CHECK(!whole(value, UINT64_MAX));
  }
}

TEST(what_is_malformed_is_refused_even_where_nothing_would_be_read) {
  const std::string good = logs_request(log_record("NOTE", 0));
  for (size_t size = 1; size < good.size(); ++size) CHECK(!is_logs_request(good.substr(0, size)));
  const std::string bad_severity = logs_request(log_record("NOTE", 0, sized(3, "\xff")));
  CHECK(throws<Malformed>([&] { Request(bad_severity, 100); }));
  CHECK(throws<TooManyRecords>([&] { Request(good + good, 3); }));
  CHECK(!is_logs_request(std::string(1 << 20, '\x0b')));  // groups within groups
}

}  // namespace
}  // namespace stepring::tests
