#include "commands/compare/plan_as_facts.hpp"

#include <algorithm>
#include <optional>

#include "exports/launch.hpp"
#include "exports/model_facts.hpp"

namespace tp_plan {
namespace {

template <class Count>
JobValue count_value(Count count) {
  return JobValue::exactly(static_cast<double>(count));
}

/// A graph of the user's own has no config, so only its size can be checked.
std::optional<TransformerSpec> spec_of_plan(const Plan& plan) {
  try {
    return model_facts(plan.graph).spec;
  } catch (const Obstacle&) {
    return std::nullopt;
  }
}

/// Trainers count FLOPs by formulas of their own. Some count attention without its mask or its
/// window, and some count frozen weights as trained.
JobValue token_flops_of(const Plan& plan, const TransformerSpec& spec) {
  const Workload& workload = plan.workload;
  const auto seq_len = static_cast<double>(workload.seq_len);
  const double own = plan.flops_per_step() / (workload.global_batch * seq_len);
  const std::int64_t head =
      spec.latent ? spec.latent->own_key + spec.latent->shared_key : spec.head_size;
  const double scores =
      12 * seq_len * static_cast<double>(std::ssize(spec.layers) * spec.heads * head);
  const double weights = 6 * static_cast<double>(active_parameter_count(plan.graph));
  const double table = 6 * static_cast<double>(spec.vocab * spec.hidden);
  constexpr double kSlack = 1.1;
  return JobValue::about(own, std::min(own, weights - (2 * table)) / kSlack,
                         std::max(own, weights + scores) * kSlack);
}

void add_model_facts(const Plan& plan, JobFacts& facts) {
  const auto all = static_cast<double>(parameter_count(plan.graph));
  const double with_towers = all + static_cast<double>(plan.graph.tower_parameters);
  facts[JobFact::Parameters] = JobValue::about(all, all, with_towers);
  facts[JobFact::NamedSize] =
      JobValue::about(all, static_cast<double>(active_parameter_count(plan.graph)), with_towers);
  const std::optional<TransformerSpec> spec = spec_of_plan(plan);
  if (!spec) return;
  facts.insert({{JobFact::Layers, count_value(spec->layers.size())},
                {JobFact::Hidden, count_value(spec->hidden)},
                {JobFact::Heads, count_value(spec->heads)},
                {JobFact::KvHeads, count_value(spec->kv_heads)},
                {JobFact::Vocabulary, count_value(spec->vocab)},
                {JobFact::TokenFlops, token_flops_of(plan, *spec)}});
  if (!plan.graph.has_experts()) {
    facts.insert({{JobFact::Ffn, count_value(spec->ffn)}, {JobFact::Experts, count_value(0)}});
    return;
  }
  facts.insert({{JobFact::Experts, count_value(spec->experts.count)},
                {JobFact::ExpertFfn, count_value(spec->experts.ffn)},
                {JobFact::TopK, count_value(spec->experts.routing.value("top_k", 0))},
                {JobFact::Ep, count_value(plan.layout.ep)},
                {JobFact::ExpertTp, count_value(plan.layout.expert_tp)}});
}

}  // namespace

JobFacts facts_of_plan(const Plan& plan) {
  const Workload& workload = plan.workload;
  const Layout& layout = plan.layout;
  const int in_sample = workload.has_reference ? 2 : 1;  // DPO counts pairs.
  const double tokens = static_cast<double>(workload.seq_len) * workload.global_batch;
  JobFacts facts = {
      {JobFact::Gpus, count_value(layout.devices())},
      {JobFact::GlobalBatch, count_value(workload.global_batch / in_sample)},
      {JobFact::SeqLen, count_value(workload.seq_len)},
      {JobFact::StepTokens, JobValue::about(tokens, workload.is_padded() ? 0 : tokens, tokens)},
      {JobFact::GpuTokens, count_value(tokens / layout.devices())},
      {JobFact::Dtype, {std::string(name_of(workload.precision()))}},
      {JobFact::Dp, count_value(layout.dp)},
      {JobFact::Tp, count_value(layout.tp())},
      {JobFact::Pp, count_value(layout.pp)},
      {JobFact::Cp, count_value(layout.cp)},
      {JobFact::VirtualStages, count_value(layout.virtual_stages())},
      {JobFact::MicroBatch, count_value(plan.micro_batch() / in_sample)},
      {JobFact::MicroBatches, count_value(layout.micro_batches)},
      {JobFact::Recompute, {std::string(name_of(layout.recompute()))}}};
  if (layout.tp() > 1) facts[JobFact::SequenceParallel] = {plan.sequence_parallel() ? "on" : "off"};
  if (layout.replicas() > 1) facts[JobFact::Zero] = count_value(layout.zero);
  if (layout.zero > 0) facts[JobFact::ZeroGroup] = count_value(layout.zero_shards);
  add_model_facts(plan, facts);
  return facts;
}

}  // namespace tp_plan
