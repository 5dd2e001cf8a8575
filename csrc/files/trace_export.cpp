#include "files/trace_export.h"

#include <map>

#include "files/trace_names.h"
#include "lines/json.h"

namespace stepring::files {
namespace {

// Rounding both ends of a span keeps what nested nested, and adds no bias to totals.
int64_t rounded_us(int64_t time_ns) {
  const int64_t rest = time_ns % 1000;
  return time_ns / 1000 + (rest >= 500) - (rest < -500);
}

class TraceWriter {
 public:
  TraceWriter(const TracedProcess& process, const Write& write)
      : process_(process), write_(write), host_hash_(process.hash(process.host)) {
    add_metadata("HH", process.host, host_hash_);
    add_metadata("PR", "rank", std::to_string(process.rank));
  }

  void add(Slice& slice) {
    if (slice.attributes.find(trace::kCategory)) hash_file(slice.attributes);  // it was imported
    const bool named_start = slice.name == "PROCESS_START";
    if (!started_) {
      started_ = true;
      Slice start{
          .start_ns = process_.first_ns, .end_ns = process_.first_ns, .name = "PROCESS_START"};
      if (named_start) start = slice;
      start.attributes.set(trace::kProcess, Value::of_text(process_.description));
      add_line(start);
    }
    if (!named_start || slice.is_span()) add_line(slice);
    if (out_.size() >= kLinesBytes) flush();
  }

  void flush() {
    write_(out_);
    out_.clear();
  }

 private:
  static constexpr size_t kLinesBytes = 256 << 10;  // in one write

  void hash_file(Fields& attributes) {
    const std::optional<Value> given = attributes.take("file");
    if (!given) return;
    const std::string_view file = given->as_text(spare_);
    auto found = file_hashes_.find(file);
    if (found == file_hashes_.end()) {
      found = file_hashes_.emplace(file, process_.hash(file)).first;
      add_metadata("FH", file, found->second);
    }
    attributes.set("fhash", Value::of_text(found->second));
  }

  void add_metadata(std::string_view kind, std::string_view name, std::string_view value) {
    begin_line(kind, "dftracer", process_.pid);
    out_ += R"(,"ph":"M")";
    Fields args;
    args.add("hhash", Value::of_text(host_hash_));
    args.add("name", Value::of_text(name));
    args.add("value", Value::of_text(value));
    end_line(args);
  }

  void add_line(Slice& slice) {
    Fields& args = slice.attributes;
    args.set("hhash", Value::of_text(host_hash_));
    const std::optional<Value> given = args.take(trace::kCategory);
    std::string_view category = given ? given->as_text(spare_) : "stepring", name = slice.name;
    bool instant = false;
    if (slice.is_span()) {
      if (const trace::CurrentName* theirs = trace::current_name_of(name)) {
        category = theirs->category;
        name = theirs->name;
      }
    } else if (name == "PROCESS_START" || name == "PROCESS_END") {
      category = "dftracer";
      name = name == "PROCESS_START" ? "start" : "end";
    } else {
      instant = true;
    }
    if (slice.step != kNoStep) {
      args.set(trace::kStep, Value::of_integer(slice.step));
      if (!args.find("step")) args.add("step", Value::of_integer(slice.step));
    }
    if (slice.went_wrong()) args.set(trace::kStatus, Value::of_text(name_of(slice.outcome)));
    if (const auto task = static_cast<int64_t>(slice.track >> 32)) {
      args.set(trace::kTask, Value::of_integer(task));
    }
    const auto thread = static_cast<uint32_t>(slice.track);
    begin_line(name, category, thread != 0 ? thread : process_.pid);
    const int64_t start_us = rounded_us(slice.start_ns);
    lines::add_number(out_ += R"(,"ts":)", start_us);
    lines::add_number(out_ += R"(,"dur":)", rounded_us(slice.end_ns) - start_us);
    out_ += instant ? R"(,"ph":"i")" : R"(,"ph":"X")";
    end_line(args);
  }

  void begin_line(std::string_view name, std::string_view category, uint64_t thread) {
    lines::add_number(out_ += R"({"id":)", ++lines_);
    out_ += R"(,"name":)";
    add_string(name);
    out_ += R"(,"cat":)";
    add_string(category);
    lines::add_number(out_ += R"(,"pid":)", process_.pid);
    lines::add_number(out_ += R"(,"tid":)", thread);
  }

  // There is at least one.
  void end_line(const Fields& args) {
    out_ += R"(,"args":{)";
    for (const auto& [key, value] : args) {
      add_string(key);
      out_ += ':';
      if (value.type == Value::kText) {
        add_string(value.text);
      } else if (value.type == Value::kTrue || value.type == Value::kFalse) {
        out_ += value.type == Value::kTrue ? "true" : "false";
      } else {
        out_ += value.as_text(spare_);
      }
      out_ += ',';
    }
    out_.back() = '}';
    out_ += "}\n";
  }

  void add_string(std::string_view text) {
    lines::add_escaped(out_ += '"', text, lines::ShortEscapes::kAll);
    out_ += '"';
  }

  const TracedProcess& process_;
  const Write& write_;
  std::string host_hash_;
  std::map<std::string, std::string, std::less<>> file_hashes_;
  std::string out_;
  Value::Spare spare_;
  uint64_t lines_ = 0;
  bool started_ = false;
};

}  // namespace

void write_trace(const TracedProcess& process, const SliceSource& source, const Write& write,
                 const Advance& advance) {
  TraceWriter writer(process, write);
  read_slices(source, [&](Slice& slice) { writer.add(slice); }, advance);
  writer.flush();
}

}  // namespace stepring::files
