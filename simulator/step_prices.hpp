#pragma once

#include <vector>

#include "core/cluster.hpp"
#include "core/program.hpp"
#include "simulator/straggler.hpp"

namespace tp_plan {

/// What steps cost each rank: on its own part of the cluster, and with the stragglers.
class StepPrices {
 public:
  /// Without `all_ranks`, a rank is as weak as the weakest of its role.
  StepPrices(const Program& program, const Cluster& cluster, bool all_ranks, Stragglers stragglers);

  /// The uniform cluster that `rank` is priced on.
  [[nodiscard]] const Cluster& part(int rank) const;
  [[nodiscard]] Signature signature(const Step& step) const {
    return signature_of(step.action, program_.mesh, cluster_);
  }
  /// A message goes at the pace of its weaker end. That a collective does is left to the replay.
  [[nodiscard]] double seconds(const Step& step, const Signature& signature, int rank) const;

 private:
  [[nodiscard]] double nominal_seconds(const Step& step, const Signature& signature,
                                       const Cluster& part) const;
  [[nodiscard]] double communication_seconds(const Step& step, const Signature& signature, int rank,
                                             const Cluster& part) const;

  const Program& program_;
  const Cluster& cluster_;
  bool all_ranks_;
  Stragglers stragglers_;
  std::vector<Cluster> parts_;  // of each role or rank; empty on a uniform cluster
};

}  // namespace tp_plan
