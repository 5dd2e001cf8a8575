#include "steps/replay.h"

#include <array>

namespace stepring::spans {
namespace {

constexpr int64_t kClockSlackNs = 1'000'000;

double seconds(int64_t from_ns, int64_t to_ns) {
  return static_cast<double>(wrapping_sub(to_ns, from_ns)) * 1e-9;
}

using Key = std::array<int64_t, 3>;
struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const int64_t part : key) {
      hash = (hash ^ hash >> 29 ^ static_cast<uint64_t>(part)) * 0x9e3779b97f4a7c15;
    }
    return hash >> 16;
  }
};

}  // namespace

struct Replay::Match {
  int32_t absent = 0;             // members
  int64_t issued_ns = INT64_MIN;  // by the last of them
  int64_t done_ns = INT64_MAX;
  int64_t shortest_ns = INT64_MAX;
};

struct Replay::Point {
  enum What : uint8_t { kChange, kIssue, kBlock, kResume };
  int64_t time_ns;
  What what;
  int32_t subject;  // a transfer, or for a change its operation
};

Replay::Replay(std::span<const Operation> operations, std::span<const Call> calls, size_t places,
               size_t steps)
    : played_(steps), starts_(places) {
  std::vector<size_t> present(steps);
  for (size_t i = 0; i < operations.size(); ++i) {
    const Operation& each = operations[i];
    const bool opens =
        i == 0 || operations[i - 1].step != each.step || operations[i - 1].place != each.place;
    present[static_cast<size_t>(each.step)] += opens;
  }
  for (size_t step = 0; step < steps; ++step) played_[step] = present[step] == places;
  const auto is_played = [&](const Operation& each) {
    return played_[static_cast<size_t>(each.step)];
  };

  std::vector<Match> matches;
  const std::vector<int32_t> matched = match(operations, calls, matches);
  const auto match_of = [&](size_t i) -> Match& {
    return matches[static_cast<size_t>(matched[i])];
  };
  for (size_t i = 0; i < operations.size(); ++i) {
    if (matched[i] >= 0 && match_of(i).absent != 0 && operations[i].wait_ns > 0) {
      played_[static_cast<size_t>(operations[i].step)] = false;
    }
  }

  std::vector<size_t> firsts;
  std::vector<Point> points;
  std::vector<int32_t> awaited(matches.size());
  for (size_t first = 0, end = 0; firsts.size() < places; first = end) {
    points.clear();
    const auto place = static_cast<int32_t>(firsts.size());
    for (; end < operations.size() && operations[end].place == place; ++end) {
      const Operation& each = operations[end];
      if (!is_played(each)) continue;
      if (each.name == Operation::kChange) {
        points.push_back({each.start_ns, Point::kChange, static_cast<int32_t>(end - first)});
      }
      if (matched[end] < 0 || match_of(end).absent != 0) continue;
      Match& own = match_of(end);
      points.push_back({each.start_ns, Point::kIssue, matched[end]});
      ++awaited[static_cast<size_t>(matched[end])];
      if (each.end_ns == 0) continue;
      if (calls[end].may_leave && each.end_ns < wrapping_sub(own.issued_ns, kClockSlackNs))
        continue;
      const int64_t duration = wrapping_sub(each.end_ns, each.start_ns);
      own.done_ns = std::min(own.done_ns, each.end_ns);
      own.shortest_ns = std::min(own.shortest_ns, duration);
      transfers_[static_cast<size_t>(matched[end])].by_clocks |= each.wait_ns < duration;
      if (each.wait_ns == 0) continue;
      points.push_back({wrapping_sub(each.end_ns, each.wait_ns), Point::kBlock, matched[end]});
      points.push_back({each.end_ns, Point::kResume, matched[end]});
    }
    firsts.push_back(nodes_.size());
    add_nodes(operations.subspan(first, end - first), points);
  }
  firsts.push_back(nodes_.size());

  // The last to come waits for nobody, so the shortest call is the transfer, by any clocks.
  for (size_t i = 0; i < matches.size(); ++i) {
    const Match& each = matches[i];
    if (each.shortest_ns == INT64_MAX) continue;
    const double shortest = seconds(0, each.shortest_ns);
    transfers_[i].seconds = transfers_[i].by_clocks
                                ? std::clamp(seconds(each.issued_ns, each.done_ns), 0.0, shortest)
                                : shortest;
  }
  const double latest = starts_.empty() ? 0 : std::ranges::max(starts_);
  for (double& start : starts_) start -= latest;
  schedule(firsts, std::move(awaited));
}

// Each operation's transfer, or -1.
std::vector<int32_t> Replay::match(std::span<const Operation> operations,
                                   std::span<const Call> calls, std::vector<Match>& matches) {
  std::vector<int32_t> matched(operations.size(), -1);
  std::unordered_map<Key, int32_t, KeyHash> numbers;
  std::unordered_map<int64_t, std::array<int64_t, 3>> counts;  // the place, the step, and how many
  for (size_t i = 0; i < operations.size(); ++i) {
    const Operation& each = operations[i];
    const Call& call = calls[i];
    if (call.channel < 0) continue;
    auto& [place, step, count] = counts[call.channel];
    if (place != each.place || step != each.step) place = each.place, step = each.step, count = 0;
    const Key key =
        call.seq < 0 ? Key{call.channel, each.step, count++} : Key{call.channel, -1, call.seq};
    const auto [found, is_new] = numbers.try_emplace(key, static_cast<int32_t>(matches.size()));
    if (is_new) {
      matches.push_back({call.members});
      transfers_.push_back({0, static_cast<int32_t>(i), false});
    }
    Match& own = matches[static_cast<size_t>(matched[i] = found->second)];
    --own.absent;
    own.issued_ns = std::max(own.issued_ns, each.start_ns);
  }
  return matched;
}

void Replay::add_nodes(std::span<const Operation> own, std::vector<Point>& points) {
  if (points.empty()) return;
  std::ranges::stable_sort(points, {}, &Point::time_ns);
  const int32_t place = own.front().place;
  const size_t first_node = nodes_.size();
  if (nodes_.empty()) origin_ns_ = points.front().time_ns;
  starts_[static_cast<size_t>(place)] = seconds(origin_ns_, points.front().time_ns);
  int64_t now = points.front().time_ns;
  int32_t piece = -1;
  int blocked = 0;
  double worked = 0;
  const auto add = [&](Action action, int32_t target) {
    if (piece >= 0) pieces_.back().seconds += worked;
    nodes_.push_back({static_cast<float>(std::exchange(worked, 0)), piece, target, place, action});
  };
  for (const Point& point : points) {
    if (blocked == 0 && piece >= 0) worked += seconds(now, point.time_ns);
    now = point.time_ns;
    blocked += (point.what == Point::kBlock) - (point.what == Point::kResume);
    if (point.what == Point::kIssue) add(Action::kIssue, point.subject);
    if (point.what == Point::kResume) add(Action::kWait, point.subject);
    if (point.what != Point::kChange) continue;
    const Operation& change = own[static_cast<size_t>(point.subject)];
    const bool ends_step = change.phase == Operation::kStepEnds;
    if (ends_step || worked > 0) add(ends_step ? Action::kEndStep : Action::kNothing, change.step);
    piece = ends_step ? -1 : static_cast<int32_t>(pieces_.size());
    if (!ends_step)
      pieces_.push_back({0, seconds(origin_ns_, now), place, change.step, change.phase});
  }
  for (Node& node : std::span(nodes_).subspan(first_node)) {
    if (node.share > 0)
      node.share /= static_cast<float>(pieces_[static_cast<size_t>(node.piece)].seconds);
  }
}

void Replay::schedule(const std::vector<size_t>& firsts, std::vector<int32_t> awaited) {
  constexpr size_t kNobody = SIZE_MAX;
  std::vector<Node> ordered;
  ordered.reserve(nodes_.size());
  std::vector<size_t> next(firsts.begin(), firsts.end() - 1), ready(next.size());
  // For each transfer, a list of the ranks that wait for it.
  std::vector<size_t> first_waiter(awaited.size(), kNobody), next_waiter(next.size());
  for (size_t place = 0; place < ready.size(); ++place) ready[place] = place;
  while (!ready.empty()) {
    const size_t place = ready.back();
    ready.pop_back();
    for (size_t& at = next[place]; at < firsts[place + 1]; ++at) {
      const Node& node = nodes_[at];
      const auto target = static_cast<size_t>(node.target);
      if (node.action == Action::kWait && awaited[target] > 0) {
        next_waiter[place] = std::exchange(first_waiter[target], place);
        break;
      }
      ordered.push_back(node);
      if (node.action != Action::kIssue || --awaited[target] > 0) continue;
      for (size_t each = first_waiter[target]; each != kNobody; each = next_waiter[each]) {
        ready.push_back(each);
      }
    }
  }
  cyclic_ = ordered.size() < nodes_.size();
  nodes_ = std::move(ordered);
}

std::vector<double> Replay::run(std::span<const double> work,
                                std::span<const double> transfers) const {
  constexpr double kNever = -1e300;
  std::vector<double> now = starts_, issued(transfers.size(), kNever), ends(played_.size(), kNever);
  for (const Node& node : nodes_) {
    double& own = now[static_cast<size_t>(node.place)];
    const auto target = static_cast<size_t>(node.target);
    if (node.share > 0) own += node.share * work[static_cast<size_t>(node.piece)];
    if (node.action == Action::kIssue) issued[target] = std::max(issued[target], own);
    if (node.action == Action::kWait) own = std::max(own, issued[target] + transfers[target]);
    if (node.action == Action::kEndStep) ends[target] = std::max(ends[target], own);
  }
  for (double before = 0; double& end : ends) {
    const double reached = std::max(end, before);
    end = reached - std::exchange(before, reached);
  }
  return ends;
}

}  // namespace stepring::spans
