#include "calibration/readers/nccl_setup.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>

#include "calibration/timing.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

/// Whether every row's busbw/algbw is the share of the buffer that this collective sends over the
/// wire. Both rates are printed with only two decimals.
bool rates_fit(const NcclTest& test, CommKind kind, int ranks) {
  const double share = wire_share(kind, ranks);
  return std::ranges::all_of(test.rows, [=](const NcclRow& row) {
    return std::abs(row.bus_rate - (share * row.algorithm_rate)) <= 0.0051 * (1 + share);
  });
}

/// The ratio of size to `count`. It is the number of ranks if `count` is one rank's part, and
/// otherwise 1.
int parts_of(const NcclTest& test) {
  const NcclRow& row = test.rows.back();
  if (row.counted_bytes == 0) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(row.bytes / row.counted_bytes, 1, kMaxDevices));
}

bool columns_fit(const NcclTest& test, CommKind kind) {
  const NcclRow& row = test.rows.back();
  const auto has_column = [&](const char* name) {
    return std::ranges::count(test.columns, name) > 0;
  };
  const bool is_old = has_column("error");
  const bool is_whole = parts_of(test) == 1;
  // All-to-all and send-receive cannot run in place, so their in-place results are never checked.
  const bool may_be_direct = !row.checked_in_place;
  const bool may_be_other = !row.checked || row.checked_in_place;
  const bool copies = !row.reduces && !row.has_root;
  switch (kind) {
    case CommKind::AllReduce: return row.reduces && !row.has_root && is_whole && may_be_other;
    case CommKind::ReduceScatter: return row.reduces && !row.has_root;
    case CommKind::AllGather: return copies && (is_old ? !has_column("redop") : may_be_other);
    case CommKind::AllToAll: return copies && (is_old ? has_column("redop") : may_be_direct);
    case CommKind::SendReceive:
      return !row.has_root && is_whole && (is_old ? copies : may_be_direct);
    case CommKind::Broadcast: return !row.reduces && row.has_root && is_whole;
    case CommKind::Reduce: return row.reduces && row.has_root;
    case CommKind::Gather:
    case CommKind::Scatter: return !row.reduces && row.has_root && !is_whole;
    case CommKind::HostCopy: return false;
  }
  return false;
}

class SetupFinder {
 public:
  SetupFinder(const NcclTest& test, const std::string& path, const Cluster& cluster)
      : test_(test), path_(path), cluster_(cluster) {
    for (const NcclRank& rank : test.ranks) listed_ = std::max(listed_, rank.rank + 1);
    if (test.is_split) listed_ = length(test.ranks);
  }

  NcclSetup find() {
    if (listed_ == 1 &&
        std::ranges::all_of(test_.rows, [](const NcclRow& row) { return row.bus_rate == 0; }))
      fail("ran on one rank, so it crossed no link", "run it with -g 8, or under mpirun");
    setup_.collective = test_.named ? *test_.named : inferred_collective();
    setup_.ranks = ranks_for(setup_.collective);
    setup_.ranks_per_node = ranks_per_node();
    return setup_;
  }

 private:
  [[noreturn]] void fail(const std::string& problem, const std::string& remedy) const {
    throw InputError(fmt::format("{}: line {}: this test {}", path_, test_.line, problem), remedy);
  }

  /// The numbers of ranks for which the rows are consistent with this collective. If the number of
  /// listed ranks is one of them, it is the only answer.
  [[nodiscard]] std::vector<int> possible_ranks(CommKind kind) const {
    constexpr int kMostRanks = 1 << 16;
    const int parts = parts_of(test_);
    if (parts > 1) return rates_fit(test_, kind, parts) ? std::vector{parts} : std::vector<int>{};
    if (listed_ > 1 && rates_fit(test_, kind, listed_)) return {listed_};
    // The list of ranks can be wrong only by being cut short, so only larger numbers are tried.
    std::vector<int> counts;
    for (int ranks = std::max(2, listed_); ranks <= kMostRanks; ++ranks) {
      if (rates_fit(test_, kind, ranks)) counts.push_back(ranks);
    }
    return counts;
  }

  CommKind inferred_collective() {
    std::vector<CommKind> kinds;
    for (std::size_t index = 0; index < kEnumSize<CommKind>; ++index) {
      const auto kind = static_cast<CommKind>(index);
      if (columns_fit(test_, kind) && !possible_ranks(kind).empty()) kinds.push_back(kind);
    }
    // A reduce-scatter's `count` is always one rank's part. Rates that are too low to tell the
    // collectives apart could otherwise leave it as a candidate.
    if (parts_of(test_) == 1 && kinds.size() > 1) std::erase(kinds, CommKind::ReduceScatter);
    if (kinds.empty()) {
      fail("has a busbw/algbw that fits no collective on its ranks",
           "save one whole test, unedited; hypercube_perf is not read");
    }
    if (kinds.size() == 1) {
      setup_.inferred.push_back(
          fmt::format("{} is inferred from the columns and from busbw/algbw", name_of(kinds[0])));
      return kinds[0];
    }
    const std::vector<CommKind> named =
        collectives_named_in(std::filesystem::path(path_).filename().string());
    if (named.size() == 1 && std::ranges::count(kinds, named[0]) > 0) {
      setup_.inferred.push_back(fmt::format("{} is taken from the file's name", name_of(named[0])));
      return named[0];
    }
    std::vector<std::string> names;
    names.reserve(kinds.size());
    for (const CommKind kind : kinds) names.emplace_back(name_of(kind));
    fail(fmt::format("could be {}, and does not say which", join(names, " or ")),
         "put the collective in the file's name, or the command in a line above the table");
  }

  int ranks_for(CommKind kind) {
    const std::vector<int> counts = possible_ranks(kind);
    if (counts.empty()) {
      fail(fmt::format("has a busbw/algbw that does not fit {} on its ranks", name_of(kind)),
           "save one whole test, unedited");
    }
    if (counts.size() > 1) {
      fail(fmt::format("lists {} of its ranks, and its rates do not tell their number",
                       listed_ == 0 ? "none" : "only some"),
           "save the whole output, from \"# Using devices\" on");
    }
    if (counts[0] != listed_) {
      setup_.inferred.push_back(fmt::format("{} ranks are inferred from {}", counts[0],
                                            parts_of(test_) > 1 ? "size/count" : "busbw/algbw"));
    }
    return counts[0];
  }

  int ranks_per_node() {
    const int ranks = setup_.ranks;
    if (length(test_.ranks) == ranks) {
      std::map<std::string, int> on_host;
      for (const NcclRank& rank : test_.ranks) ++on_host[rank.host];
      const int each = on_host.begin()->second;
      if (std::ranges::all_of(on_host, [=](const auto& host) { return host.second == each; }))
        return each;
      fail("has more ranks on some hosts than on others", "run as many on each");
    }
    const int node = cluster_.links.empty() ? ranks : cluster_.links[node_level(cluster_)].devices;
    const int each = std::min(ranks, node);
    if (ranks % each != 0) {
      fail(fmt::format("does not list its {} ranks, which fill no whole nodes of {}", ranks, node),
           "save the whole output, from \"# Using devices\" on");
    }
    setup_.inferred.push_back(
        fmt::format("the ranks' hosts are not listed, so {} a node are assumed", each));
    return each;
  }

  const NcclTest& test_;
  const std::string& path_;
  const Cluster& cluster_;
  int listed_ = 0;
  NcclSetup setup_;
};

}  // namespace

NcclSetup setup_of(const NcclTest& test, const std::string& path, const Cluster& cluster) {
  return SetupFinder(test, path, cluster).find();
}

}  // namespace tp_plan
