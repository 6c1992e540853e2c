#pragma once

#include "cost/frameworks/target.hpp"
#include "cost/hardware/cluster.hpp"
#include "cost/signature.hpp"

namespace tp_plan {

/// What software adds to the hardware's times: kernel launches, jitter, and communication that
/// slows the compute it overlaps with. A target has fitted coefficients for these. The native
/// backend has none, so until it has been timed on the cluster's GPUs it borrows those of the best
/// measured framework.
class Overheads {
 public:
  /// The cluster and the target must outlive this. `serves` selects a serving engine's overheads
  /// instead of a trainer's.
  Overheads(Platform platform, bool serves);

  /// The instruction's time, including the overheads.
  [[nodiscard]] double seconds(const Action& action, const Signature& signature) const;
  /// The share of the instruction's time for which it delays overlapped compute.
  [[nodiscard]] double hindering_share(const Action& action, const Signature& signature) const;
  /// The same share for any overlapped communication with this purpose.
  [[nodiscard]] double hindering_share(Purpose purpose) const;
  /// How long the host takes to issue the instruction.
  [[nodiscard]] double host_seconds(const Signature& signature) const;
  /// What launches add to a layer's time on the device. The host runs ahead of the device, so this
  /// is any excess of host time over device time, plus a fitted share of the shorter of the two.
  [[nodiscard]] double host_wait_seconds(double host_s, double device_s) const;

  /// The factor on all times for so many devices.
  [[nodiscard]] double jitter(int devices) const;

 private:
  const Cluster* cluster_;
  const Target* target_;
  const Target* software_;  // the target whose coefficients apply; null if there are no overheads
  bool is_borrowed_ = false;
  double borrowed_jitter_ = 1;
};

}  // namespace tp_plan
