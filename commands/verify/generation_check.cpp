#include "commands/verify/generation_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backend/runtime/generator.hpp"
#include "backend/runtime/trainer.hpp"
#include "commands/common/execution_context.hpp"
#include "core/arithmetic.hpp"
#include "models/drafting.hpp"
#include "planner/shrink.hpp"

namespace tp_plan {
namespace {

/// Random prompts of different lengths. The first has the full input length.
std::vector<Prompt> ragged_prompts(const Plan& plan) {
  const Graph& graph = plan.graph;
  const auto tokens = std::ranges::find(graph.tensors, InputKind::Tokens, &Tensor::input_kind);
  const std::int64_t vocabulary = graph.id_range(static_cast<int>(tokens - graph.tensors.begin()));
  const std::int64_t longest = inference_of(plan.workload).input_len;
  std::vector<Prompt> prompts(plan.workload.global_batch);
  for (std::int64_t sequence = 0; sequence < length(prompts); ++sequence) {
    for (std::int64_t at = 0; at < longest - (3 * sequence % longest); ++at)
      prompts[sequence].push_back(random_id(sequence, at, vocabulary));
  }
  return prompts;
}

JsonNode as_json(const std::vector<Prompt>& sequences) { return {Json(sequences), "the prompts"}; }

/// The tokens that were picked at one depth, and their logits. Both are [batch, output_len].
struct Picked {
  HostTensor ids;
  HostTensor logits;
};

std::vector<Picked> by_depth(const HostTensors& dump) {
  std::vector<Picked> all = {{dump.at(kSampledTokensTensor), dump.at(kSampledLogitsTensor)}};
  if (!dump.contains(kDraftTokensTensor)) return all;
  const HostTensor& ids = dump.at(kDraftTokensTensor);
  const std::int64_t size = std::ssize(all[0].ids.values);
  for (std::int64_t depth = 0; depth < ids.shape[0]; ++depth) {
    Picked own = all[0];
    std::copy_n(ids.values.begin() + (depth * size), size, own.ids.values.begin());
    std::copy_n(dump.at(kDraftLogitsTensor).values.begin() + (depth * size), size,
                own.logits.values.begin());
    all.push_back(std::move(own));
  }
  return all;
}

/// Gives each depth the tokens that it read while generating. The main model read the prompts and
/// then its own picks. Each further depth read the prompts as the depth before it did, but from one
/// position later, and then the picks of that depth.
RunSettings tokens_as_read(std::vector<Prompt> prompts, const std::vector<Picked>& picked) {
  const auto followed_by = [](std::vector<Prompt> rows, const HostTensor& ids) {
    for (std::int64_t index = 0; index < std::ssize(ids.values); ++index)
      rows[index / ids.shape[1]].push_back(static_cast<std::int32_t>(ids.values[index]));
    return rows;
  };
  RunSettings settings{.tokens = as_json(followed_by(prompts, picked[0].ids))};
  for (int depth = 1; depth < length(picked); ++depth) {
    std::vector<Prompt> rows = followed_by(prompts, picked[depth - 1].ids);
    for (int sequence = 0; sequence < length(rows); ++sequence) {
      // The first token moves to the end, where it is past all positions that are compared.
      std::ranges::rotate(rows[sequence], rows[sequence].begin() + 1);
      std::copy_n(rows[sequence].begin(), prompts[sequence].size(), prompts[sequence].begin());
    }
    settings.later_tokens.push_back(as_json(rows));
  }
  return settings;
}

/// Runs whole sequences through the unsharded model. The result has the shape [batch, seq,
/// vocabulary].
HostTensor logits_without_cache(Plan plan, int depth, const RunSettings& settings) {
  plan.workload.inference.reset();
  // A dump has the logits of the head's last operator, so the head ends with this depth's loss.
  Graph& graph = plan.graph;
  Block& head = graph.blocks[graph.loss().block];
  head.ops = picks_of(graph)[depth].ops;
  head.output = graph.loss().output;
  Plan whole = unsharded(plan);
  HostTensors results;
  Trainer(program_to_run(whole, {.fuses_kernels = false}, {}, {}), settings).step(&results);
  return results.at("logits");
}

Picked picked_by(Plan plan, const LoweringOptions& options, const ExecutionContext& context,
                 const Reporter& reporter) {
  const RunSettings settings{.tokens = as_json(ragged_prompts(plan))};
  HostTensors dump;
  Generator(program_to_run(plan, options, context, reporter), settings, context).step(&dump);
  return by_depth(dump)[0];
}

}  // namespace

Verification verify_fp8_cache(const Plan& plan, const LoweringOptions& options,
                              const ExecutionContext& context, const Reporter& reporter) {
  const Picked expected = picked_by(unsharded(plan), {}, {}, {});
  Picked actual = picked_by(plan, options, context, reporter);
  // After two tokens that nearly tie, the runs may continue different texts.
  const std::int64_t output_len = expected.ids.shape[1];
  bool have_parted = false;
  for (std::int64_t index = 0; index < std::ssize(expected.ids.values); ++index) {
    if (index % output_len == 0) have_parted = false;
    if (have_parted) actual.logits.values[index] = expected.logits.values[index];
    have_parted = have_parted || actual.ids.values[index] != expected.ids.values[index];
  }
  const std::string name = "best logits with the cache in fp8";
  // The least difference can round an entry to the next value of fp8, which is 6% or more away. So
  // fp32's tolerance is out of reach.
  return compare_tensors({{name, expected.logits}}, {{name, actual.logits}},
                         is_half(plan.workload.dtype) ? DType::Bf16 : DType::Fp16);
}

Verification verify_generation(Plan plan, const LoweringOptions& options,
                               const ExecutionContext& context, const Reporter& reporter) {
  const std::vector<Prompt> prompts = ragged_prompts(plan);
  const std::int64_t output_len = inference_of(plan.workload).output_len;
  HostTensors dump;
  Generator(program_to_run(plan, options, context, reporter), {.tokens = as_json(prompts)}, context)
      .step(&dump);
  const std::vector<Picked> picked = by_depth(dump);
  const RunSettings settings = tokens_as_read(prompts, picked);
  HostTensors expected;
  HostTensors actual;
  for (int depth = 0; depth < length(picked); ++depth) {
    const HostTensor logits = logits_without_cache(plan, depth, settings);
    const std::string suffix = depth == 0 ? "" : fmt::format(" of draft {}", depth);
    const std::string picked_name = "logits of the picked tokens" + suffix;
    const std::string best_name = "best logits" + suffix;
    for (const std::string& name : {picked_name, best_name})
      expected[name] = actual[name] = picked[depth].logits;
    for (std::int64_t index = 0; index < length(prompts) * output_len; ++index) {
      const std::int64_t sequence = index / output_len;
      const std::int64_t position = std::ssize(prompts[sequence]) - 1 + (index % output_len);
      const auto row = std::span(logits.values)
                           .subspan(((sequence * logits.shape[1]) + position) * logits.shape[2],
                                    logits.shape[2]);
      expected[picked_name].values[index] =
          row[static_cast<std::size_t>(picked[depth].ids.values[index])];
      expected[best_name].values[index] = std::ranges::max(row);
    }
  }
  return compare_tensors(expected, actual, plan.workload.precision());
}

}  // namespace tp_plan
