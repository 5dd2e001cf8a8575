// Plays a window of steps again, with other durations, to tell what each one cost.
//
// A rank's time is work, in pieces that each lie in one phase, or a wait for a transfer. A transfer
// begins when the last of its members has issued it. Those are all the dependencies, and they come
// from the recorded operations alone, so any schedule can be played.
#pragma once

#include <span>

#include "steps/operations.h"

namespace stepring::spans {

// What an operation is to the replay. Calls match by channel, and then by `seq` or, without one, by
// their order in the step.
struct Call {
  int64_t channel;  // -1 if it is no call
  int64_t seq;      // -1 for none
  int32_t members;
  int32_t may_leave;  // before the others have come, as a sender or a root may
};

class Replay {
 public:
  struct Piece {
    double seconds;
    double start;  // in seconds from a moment that is the same for all
    int32_t place, step;
    int64_t phase;
  };
  struct Transfer {
    double seconds;
    int32_t operation;  // one of its members'
    int32_t by_clocks;  // not all of them waited throughout, so it rests on their clocks
  };

  // `operations` are by rank, and have the changes of phase. There is a call for each.
  Replay(std::span<const Operation> operations, std::span<const Call> calls, size_t places,
         size_t steps);

  const std::vector<Piece>& pieces() const { return pieces_; }
  const std::vector<Transfer>& transfers() const { return transfers_; }
  // By step. One is left out if a rank lacks it, or a call in it that was waited for has no match.
  const std::vector<uint8_t>& played() const { return played_; }
  // Ranks wait for each other in a circle, so nothing can be played.
  bool cyclic() const { return cyclic_; }

  // By how much each step moves the last rank's time on, given each piece's and transfer's seconds.
  std::vector<double> run(std::span<const double> work, std::span<const double> transfers) const;

 private:
  enum class Action : uint8_t { kNothing, kIssue, kWait, kEndStep };
  // A share of a piece's work, and then an action on a transfer or a step.
  struct Node {
    float share;
    int32_t piece, target, place;
    Action action;
  };
  struct Match;
  struct Point;

  std::vector<int32_t> match(std::span<const Operation>, std::span<const Call>,
                             std::vector<Match>&);
  void add_nodes(std::span<const Operation> own, std::vector<Point>& points);
  void schedule(const std::vector<size_t>& firsts, std::vector<int32_t> awaited);

  std::vector<Piece> pieces_;
  std::vector<Transfer> transfers_;
  std::vector<uint8_t> played_;
  int64_t origin_ns_ = 0;
  std::vector<double> starts_;  // by place
  std::vector<Node> nodes_;     // in an order in which each comes after all that it waits for
  bool cyclic_ = false;
};

}  // namespace stepring::spans
