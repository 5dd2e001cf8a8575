#include "samples/fold.h"

#include <cmath>

namespace stepring::samples {
namespace {

double seconds(int64_t from_ns, int64_t to_ns) {
  return static_cast<double>(wrapping_sub(to_ns, from_ns)) * 1e-9;
}

// What one stream last said of a series.
struct Latest {
  Series* series = nullptr;
  int64_t time_ns = 0;
  double value = 0;
  Track track = 0;
  std::optional<double> fell_from;
};

class Folder {
 public:
  Folder(const std::vector<int64_t>& edges, const std::set<std::string, std::less<>>& only)
      : edges_(edges), only_(only) {}

  void take(const Placed& placed) {
    Stream& stream = *placed.stream;
    gap_ns_ = stream.longest_gap_ns();
    host_ = lookup(stream.about(), "host.name");
    const int64_t margin_ns = kGapsOfARank * gap_ns_;
    choose_columns(stream);
    rows_.clear();
    stream.read(wrapping_sub(edges_.front(), wrapping_add(placed.shift_ns, margin_ns)),
                wrapping_sub(edges_.back(), wrapping_sub(placed.shift_ns, margin_ns)),
                [&](const Event& event) {
                  take_sample(event, wrapping_add(event.time_ns, placed.shift_ns), stream.names());
                });
  }

  std::vector<Device> devices() && {
    std::vector<Device> result;
    for (auto& [key, device] : devices_) result.push_back(std::move(device));
    return result;
  }

 private:
  struct Column {
    int place = -1;
    bool counter = false;
  };
  struct Row {
    Device* device = nullptr;
    std::vector<Latest> latest;
  };

  void choose_columns(const Stream& stream) {
    columns_.assign(stream.names().end(), {});
    width_ = 0;
    for (NameId id = 0; id < columns_.size(); ++id) {
      const auto metric = stream.metrics().find(stream.names()[id]);
      if (metric == stream.metrics().end()) continue;
      if (!only_.empty() && !only_.contains(metric->first)) continue;
      columns_[id] = {width_++, metric->second.kind == "counter"};
    }
  }

  void take_sample(const Event& event, int64_t time_ns, const Names& names) {
    key_ = names[event.name];
    longest_s_ = seconds(0, key_ == "rank" ? kGapsOfARank * gap_ns_ : gap_ns_);
    values_.clear();
    for_each_attribute(event.attributes, [&](const Attribute& each) {
      if (each.type == Type::kText) {
        append_sized(key_, each.text);
      } else if (each.key < columns_.size() && columns_[each.key].place >= 0) {
        const bool whole = each.type == Type::kInteger;
        const double value = whole ? static_cast<double>(each.integer) : each.real;
        if (std::isfinite(value)) values_.emplace_back(each.key, value);
      }
    });
    if (values_.empty()) return;
    Row& row = rows_[key_];
    if (row.device == nullptr) {
      row = {&device_of(event, names), std::vector<Latest>(static_cast<size_t>(width_))};
      row.device->hosts.emplace(host_);
    }
    // The number of edges up to this time: 1 in the first stretch.
    passed_ = static_cast<size_t>(std::upper_bound(edges_.begin(), edges_.end(), time_ns) -
                                  edges_.begin());
    for (const auto& [id, value] : values_) {
      Latest& latest = row.latest[static_cast<size_t>(columns_[id].place)];
      Latest now{latest.series, time_ns, value, event.track, std::nullopt};
      if (now.series == nullptr) {
        now.series = &row.device->series[std::string(names[id])];
        now.series->tallies.resize(edges_.size() - 1);
      }
      add(latest, now, columns_[id].counter);
      latest = now;
    }
  }

  // Sources may word a GPU's other labels differently.
  Device& device_of(const Event& event, const Names& names) {
    Device device{std::string(names[event.name]), {}, {}, {}};
    for_each_attribute(event.attributes, [&](const Attribute& each) {
      if (each.type == Type::kText) device.labels.emplace(names[each.key], each.text);
    });
    const std::string uuid(lookup(device.labels, "gpu_uuid"));
    const std::string key = device.kind + (uuid.empty() ? encode_about(device.labels) : uuid);
    return devices_.try_emplace(key, std::move(device)).first->second;
  }

  void add(const Latest& before, Latest& now, bool counter) {
    Series& series = *now.series;
    const bool follows = before.series != nullptr && before.track == now.track;
    bool joined = follows && before.time_ns < now.time_ns &&
                  seconds(before.time_ns, now.time_ns) <= longest_s_;
    if (counter && follows) {
      // A fall is a reset. If the next rise brings the old total back, the reading was bad.
      if (now.value <= before.value) now.fell_from = before.fell_from;
      if (now.value < before.value && !now.fell_from) now.fell_from = before.value;
      if (now.fell_from || (before.fell_from && now.value >= *before.fell_from)) joined = false;
    }
    if (now.time_ns <= series.counted_until_ns) return;
    if (passed_ > 0 && passed_ < edges_.size()) {
      Tally& tally = series.tallies[passed_ - 1];
      ++tally.count;
      tally.sum += tally.last = now.value;
      if (!counter) widen(tally, now.value);
    }
    if (joined) share_out(before, now, counter);
    series.counted_until_ns = now.time_ns;
  }

  void share_out(const Latest& before, const Latest& now, bool counter) {
    const int64_t from_ns = std::max(before.time_ns, now.series->counted_until_ns);
    const double level = counter ? (now.value - before.value) / seconds(before.time_ns, now.time_ns)
                                 : (before.value + now.value) / 2;
    for (size_t i = std::min(passed_, edges_.size() - 1); i > 0 && edges_[i] > from_ns; --i) {
      const double overlap_s =
          seconds(std::max(from_ns, edges_[i - 1]), std::min(now.time_ns, edges_[i]));
      if (overlap_s <= 0) continue;
      Tally& tally = now.series->tallies[i - 1];
      tally.amount += level * overlap_s;
      tally.covered_s += overlap_s;
      if (counter) widen(tally, level);
    }
  }

  static void widen(Tally& tally, double value) {
    tally.least = std::min(tally.least, value);
    tally.most = std::max(tally.most, value);
  }

  const std::vector<int64_t>& edges_;
  const std::set<std::string, std::less<>>& only_;
  std::map<std::string, Device> devices_;

  int64_t gap_ns_ = 0;  // of the stream at hand
  std::string_view host_;
  std::vector<Column> columns_;
  int width_ = 0;
  std::unordered_map<std::string, Row> rows_;

  std::string key_;  // of the sample at hand
  std::vector<std::pair<NameId, double>> values_;
  double longest_s_ = 0;
  size_t passed_ = 0;
};

}  // namespace

std::vector<Device> fold(std::vector<Placed> streams, const std::vector<int64_t>& edges,
                         const std::set<std::string, std::less<>>& only) {
  if (edges.size() < 2 || !std::is_sorted(edges.begin(), edges.end())) return {};
  std::ranges::stable_sort(streams, {}, [](const Placed& each) {
    return wrapping_add(each.stream->first_ns(), each.shift_ns);
  });
  Folder folder(edges, only);
  for (const Placed& each : streams) folder.take(each);
  return std::move(folder).devices();
}

}  // namespace stepring::samples
