#include "receive/schema.h"

#include <array>

#include "base/wire.h"
#include "receive/values.h"

namespace stepring::receive {
namespace {

using namespace protobuf;

// What a sized field holds.
enum Shape : uint8_t {
  kAnything,
  kText,
  kAnyValue,
  kArrayValue,
  kKeyValueList,
  kKeyValue,
  kScope,
  kEntityRef,
  kResource,
  kLogsRequest,
  kResourceLogs,
  kScopeLogs,
  kLogRecord,
  kTracesRequest,
  kResourceSpans,
  kScopeSpans,
  kSpan,
  kSpanEvent,
  kSpanLink,
  kSpanStatus,
  kShapeCount,
};

constexpr size_t kFieldLimit = 16;

// By message and field number, from opentelemetry/proto/{common,resource,logs,trace}/v1.
constexpr auto kShapes = [] {
  std::array<std::array<Shape, kFieldLimit>, kShapeCount> shapes{};
  const auto define = [&](Shape message, std::initializer_list<std::pair<size_t, Shape>> fields) {
    for (const auto& [number, shape] : fields) shapes[message][number] = shape;
  };
  define(kAnyValue, {{1, kText}, {5, kArrayValue}, {6, kKeyValueList}});
  define(kArrayValue, {{1, kAnyValue}});
  define(kKeyValueList, {{1, kKeyValue}});
  define(kKeyValue, {{1, kText}, {2, kAnyValue}});
  define(kScope, {{1, kText}, {2, kText}, {3, kKeyValue}});
  define(kEntityRef, {{1, kText}, {2, kText}, {3, kText}, {4, kText}});
  define(kResource, {{1, kKeyValue}, {3, kEntityRef}});
  define(kLogsRequest, {{1, kResourceLogs}});
  define(kResourceLogs, {{1, kResource}, {2, kScopeLogs}, {3, kText}});
  define(kScopeLogs, {{1, kScope}, {2, kLogRecord}, {3, kText}});
  define(kLogRecord, {{3, kText}, {5, kAnyValue}, {6, kKeyValue}, {12, kText}});
  define(kTracesRequest, {{1, kResourceSpans}});
  define(kResourceSpans, {{1, kResource}, {2, kScopeSpans}, {3, kText}});
  define(kScopeSpans, {{1, kScope}, {2, kSpan}, {3, kText}});
  define(kSpan, {{3, kText}, {5, kText}, {9, kKeyValue}});
  define(kSpan, {{11, kSpanEvent}, {13, kSpanLink}, {15, kSpanStatus}});
  define(kSpanEvent, {{2, kText}, {3, kKeyValue}});
  define(kSpanLink, {{3, kText}, {4, kKeyValue}});
  define(kSpanStatus, {{2, kText}});
  return shapes;
}();

[[gnu::always_inline]] inline bool is_text(std::string_view bytes) {
  return is_ascii(bytes) || is_utf8(bytes);
}

bool is_message(Shape message, std::string_view bytes, int depth) {
  bool valid = depth >= 0;
  const auto check = [&](const Field& field) {
    if (!valid || field.tag >> 3 >= kFieldLimit || (field.tag & 7) != kSized) return;
    const Shape shape = kShapes[message][field.tag >> 3];
    if (shape == kAnything) return;
    if (shape == kText) {
      valid = is_text(field.bytes);
    } else if (PlainPair pair;
               shape == kKeyValue && depth >= 2 && read_plain_pair(field.bytes, pair)) {
      valid = is_text(pair.key) && is_text(pair.value.bytes);
    } else {
      valid = is_message(shape, field.bytes, depth - 1);
    }
  };
  return for_each_field(bytes, check, depth) && valid;
}

}  // namespace

bool is_logs_request(std::string_view bytes_untrusted) {
  return is_message(kLogsRequest, bytes_untrusted, kMaxDepth);
}

bool is_traces_request(std::string_view bytes_untrusted) {
  return is_message(kTracesRequest, bytes_untrusted, kMaxDepth);
}

}  // namespace stepring::receive
