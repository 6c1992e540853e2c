#include <algorithm>
#include <nlohmann/json.hpp>

#include "cost/fits.hpp"
#include "cost/frameworks/targets.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("few values are fitted to whole runs") {
  std::size_t count = run_fit()["gpus"].keys().size();
  for (const auto& [owner, values] : run_fit()["targets"].members()) count += values.keys().size();
  CHECK(count < 100);
}

TEST_CASE("no target beats the timings of a GPU or of a link by more than a tenth") {
  using enum Coefficient;
  for (const std::string& gpu : cluster_preset_names()) {
    const Cluster cluster = preset_cluster(gpu, 16);
    const double sustained = cluster.device.sustained_share;
    CAPTURE(gpu);
    CHECK(sustained <= 1.1);
    if (cluster.device.basis == Basis::Datasheet) continue;  // It has no timings.
    for (const std::string& name : target_names()) {
      for (const int year : {2021, 2023, 2025, 2026}) {
        const SharedTarget target = fitted_target({name, year}, cluster);
        if (target->traits.own_backend) continue;
        CAPTURE(name);
        const auto factor = [&](Coefficient each) { return target[each] > 0 ? target[each] : 1; };
        const double gemm =
            factor(Matmul) * std::min(1.0, factor(ExpertMatmul)) * std::min(1.0, factor(Fp8Matmul));
        CHECK(sustained / gemm <= 1.1);
        CHECK(sustained / factor(Attention) <= 1.1);
        for (std::size_t each = 0; each < ordinal(Accumulation); ++each)
          CHECK(1 / factor(static_cast<Coefficient>(each)) <= 1.1);
      }
    }
  }
}

}  // namespace
}  // namespace tp_plan::testing
