// One streaming pass over a stream: the journal's reader joined to the pairer.
#pragma once

#include "journal/reader.h"
#include "spans/pairer.h"

namespace stepring::spans {

// The sink has what Pairer needs, and on_chunk(), before the events of each chunk. It may have
// on_sample(event).
template <typename Sink>
class Pass {
 public:
  Pass(const std::string& run_path, const std::string& stream, Sink& sink)
      : sink_(sink), reader_(run_path, stream), pairer_(sink) {}

  // Reads one more chunk; false if there is none for now.
  bool advance() { return reader_.read(*this); }
  // In two halves: whether segments are gone before the next chunk, and then that very chunk.
  bool removal_is_next() { return reader_.removal_is_next(); }
  bool advance_if_ready() { return reader_.ready() && advance(); }
  void rest() { reader_.rest(); }
  void stop_after(uint64_t segment) { reader_.stop_after(segment); }

  void transfer(Archive& archive) {
    using enum journal::field::Pass;
    archive(kReader, reader_, kEnded, ended_, kHadGap, had_gap_);
    pairer_.transfer(archive, names());
  }

  const journal::Reader& reader() const { return reader_; }
  const Names& names() const { return reader_.names(); }
  Pairer& pairer() { return pairer_; }
  const Pairer& pairer() const { return pairer_; }
  // Whether the end of the process has been read.
  bool ended() const { return ended_; }
  bool had_gap() const { return had_gap_; }
  // The number of the event that the sink is being told of. A gap has that of the event after it.
  uint64_t position() const { return position_; }

 private:
  friend class journal::Reader;

  void on_chunk() {
    if (!std::exchange(begun_, true)) pairer_.set_process(reader_.process());
    sink_.on_chunk();
  }

  void on_gap() {
    had_gap_ = true;

    position_ = reader_.cursor();
    pairer_.abort_all();
  }

  [[gnu::always_inline]] void on_plain_event(const Event& event) {
    position_ = event.sequence;
    pairer_.add_boundary(event, sink_);
  }

  void on_event(const Event& event) {
    if (ends_process(event)) ended_ = true;
    position_ = event.sequence;
    if constexpr (requires { sink_.on_sample(event); }) {
      if (event.kind == Kind::kSample) sink_.on_sample(event);
    }
    pairer_.add(event);
  }

  Sink& sink_;
  journal::Reader reader_;
  Pairer pairer_;
  uint64_t position_ = 0;
  bool begun_ = false;
  bool ended_ = false;
  bool had_gap_ = false;
};

// The step that an event shows: an END has its START's.
inline int64_t step_of(const Event& event, const Span* span) {
  return event.kind == Kind::kEnd && span != nullptr ? span->step : event.step;
}

}  // namespace stepring::spans
