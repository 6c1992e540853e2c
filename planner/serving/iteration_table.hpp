#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "planner/lowering/iteration_lowering.hpp"

namespace tp_plan {

/// The time of one layer on the device, and the host's time to launch it.
struct LayerTime {
  double device_s = 0;
  double host_s = 0;
};

/// The times of the parts of a server's iterations. They are lowered and priced at the sizes 1, 2,
/// 3, 4, 6, 8, 12 and so on when first needed, and are interpolated between those.
class IterationTable {
 public:
  IterationTable(const Plan& server, int queries);
  /// The same instructions at other prices.
  IterationTable(const IterationTable& lowered, Cluster cluster, SharedTarget target);

  /// Adds `weight` times the part's time to each entry of `times`, which is indexed as
  /// PartSignatures is.
  void add(IterationPart part, double count, double weight, std::span<LayerTime> times);
  /// The same for a part that depends on the sequences' length too.
  void add(IterationPart part, double count, double length, double weight,
           std::span<LayerTime> times);

  [[nodiscard]] Platform platform() const { return {cluster_, target_}; }

 private:
  using Point = std::tuple<IterationPart, int, int>;
  struct Lowered {
    IterationLowering lowering;
    std::map<Point, PartSignatures> points{};
  };
  using Times = std::vector<LayerTime>;

  void add_point(IterationPart part, int count_place, int length_place, double weight,
                 std::span<LayerTime> times);
  Times priced(IterationPart part, int count_place, int length_place);

  std::shared_ptr<Lowered> lowered_;
  Cluster cluster_;
  SharedTarget target_;
  /// By part, and by the places of the length and the count on the grid. Unknown times are empty.
  std::array<std::vector<std::vector<Times>>, kIterationParts> known_;
};

}  // namespace tp_plan
