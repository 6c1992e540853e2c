#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.hpp"
#include "planner/plan.hpp"
#include "program/program.hpp"

namespace tp_plan::testing {

using Words = std::vector<std::string>;

/// A folder that goes with its test.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] std::string path(const std::string& name = "") const {
    return (folder_ / name).string();
  }
  [[nodiscard]] std::string file(const std::string& name, std::string_view text) const;

 private:
  std::filesystem::path folder_;
};

std::string source_path(const std::string& relative);

/// A path in the folder of third-party data beside the checkout. Without that, the test is skipped.
std::optional<std::string> shared_path(const std::string& relative);

/// Checks that `action` throws an InputError whose message holds all of `parts`.
void check_refused(const std::function<void()>& action, const Words& parts);

/// Equal within a relative tolerance, however small the numbers are.
inline doctest::Approx about(double value, double tolerance = 1e-9) {
  return doctest::Approx(value).epsilon(tolerance).scale(0);
}

Graph graph_from(const std::string& text);
Graph config_from(const std::string& text);
Cluster cluster_from(const std::string& text);
/// As if the own backend had been timed there, so that steps cost their prices and nothing else.
inline Cluster as_timed(Cluster cluster) {
  cluster.calibration_runs = 1;
  return cluster;
}

/// With sizes that few meshes divide, and with biases.
Graph small_experts(const std::string& family = "mixtral", int layers = 2, int experts = 5,
                    int top_k = 2);
Graph small_gpt2(int layers = 2);
/// Between them, these have every trait that a family can have.
Words unusual_families();
/// The name's first word is the model_type. small_families.json has the keys that some of them add.
Graph small_family(const std::string& family, int head_size = 8);
Graph small_llama(int heads = 6, int kv_heads = 2, int layers = 2, int head_size = 4);

/// A plan for CPU ranks that is written by hand. At first, tp ranks all do identical work, and all
/// parameters are random, biases and norm weights too.
class HandPlan {
 public:
  HandPlan(Graph graph, const Layout& layout, int global_batch, int seq_len = 1);

  /// Sets an operator's strategy by a word for each tp axis. Its output lives as it is produced,
  /// and its parameters as it reads them.
  HandPlan& split(const std::string& op, const Words& words);
  HandPlan& split(int op, const Strategy& strategy);
  HandPlan& shard(const std::string& tensor, const Words& words);
  HandPlan& shard(int tensor, const Sharding& sharding);

  [[nodiscard]] int tensor_called(const std::string& name) const;
  [[nodiscard]] int op_called(const std::string& name) const;

  Plan plan;

 private:
  [[nodiscard]] Sharding sharding_from(const Dims& dims, const Words& words) const;
};

/// Checks the plan's numbers against one rank's.
void check_matches_unsharded(const Plan& plan);

/// One step's dump, with its gradient norm. Weights are seeded unless `weights` has them all.
HostTensors first_step(const Plan& plan, const HostTensors& weights = {},
                       const std::string& tokens = "");

using Values = std::vector<float>;
void check_values(const HostTensor& tensor, const Values& expected);

/// The kinds of the communication steps of one phase, for one layer of `block`, in order.
Words communication_in(const Program& program, Phase phase, const std::string& block);

/// The total number of instructions that the stage issues in one step.
std::int64_t issued_instructions(const StageProgram& stage_program);

}  // namespace tp_plan::testing

template <>
struct doctest::StringMaker<tp_plan::testing::Words> {
  static doctest::String convert(const tp_plan::testing::Words& words) {
    return tp_plan::join(words).c_str();
  }
};
