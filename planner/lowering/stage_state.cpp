#include "planner/lowering/stage_state.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "core/arithmetic.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/ops/balancing_loss.hpp"
#include "planner/lowering/optimizer_step.hpp"
#include "planner/module_rules.hpp"

namespace tp_plan {
namespace {

constexpr LayerRun kNoLayers{-1, 1, 0};

/// The stages that hold a shared parameter. If more than two use it, all stages hold it, so that
/// one collective can sum its gradient.
std::vector<int> holders_of(const Tensor& tensor, const Plan& plan,
                            const std::vector<std::vector<Segment>>& chunks) {
  std::set<int> stages;
  for (int chunk = 0; chunk < length(chunks); ++chunk) {
    for (const Segment& segment : chunks[chunk]) {
      const auto is_here = [&](Use use) {
        return plan.graph.ops[use.op].block == segment.run.block;
      };
      if (std::ranges::any_of(tensor.uses, is_here)) stages.insert(plan.layout.stage_of(chunk));
    }
  }
  if (stages.size() <= 2) return {stages.begin(), stages.end()};
  std::vector<int> all(plan.layout.pp);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

/// Where tp leaves the embedding whole, a rank also holds the state of the other ranks' shards.
void add_unsplit_table(const ParameterBucket& bucket, std::size_t first_buffer,
                       ProgramRecorder& emitter) {
  const auto embeds = [&](Use use) { return emitter.graph.ops[use.op].kind == OpKind::Embedding; };
  const int others = emitter.plan.layout.tp() - 1;
  if (!emitter.traits.splits_only_layers || others == 0 ||
      std::ranges::none_of(emitter.graph.tensors[bucket.members.front().tensor].uses, embeds))
    return;
  for (std::size_t index = first_buffer, end = emitter.stage_program.buffers.size(); index < end;
       ++index) {
    const Buffer own = emitter.stage_program.buffers[index];
    emitter.declare(
        emitter.on_each_rank(DType::Byte, {own.bytes * others}),
        {.name = {}, .kind = own.kind, .region = Region::Persistent, .indexing = Indexing::None});
  }
}

/// Norms' weights and biases are the parameters that start out constant. So does an adapter's B.
bool decays(const Tensor& parameter, const LoweringOptions& options) {
  return options.decays_vectors || parameter.initial == Initial::Normal || parameter.is_adapter;
}

}  // namespace

StageState::StageState(ProgramRecorder& emitter, int stage,
                       const std::vector<std::vector<Segment>>& chunks)
    : emitter_(emitter), plan_(emitter.plan), stage_(stage) {
  const Graph& graph = plan_.graph;
  if (!plan_.workload.inference) add_totals();
  if (emitter.traits.wraps_module) {
    shared_buckets_ = add_parameters(kNoLayers);
    for (const ParameterBucket& bucket : shared_buckets_)
      add_views(bucket, {bucket.weight, bucket.gradient}, emitter_, shared_);
    return;
  }
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter || tensor.block >= 0) continue;
    const std::vector<int> holders = holders_of(tensor, plan_, chunks);
    if (std::ranges::count(holders, stage) > 0) add_shared_parameter(index, holders);
  }
}

void StageState::add_totals() {
  const Graph& graph = plan_.graph;
  record_into(tasks_.prepare, kNoLayers);
  if (stage_ == plan_.layout.stage_of(length(plan_.layout.chunks) - 1)) {
    const Operator& loss = graph.loss();
    const Strategy& strategy = plan_.strategies[graph.blocks[loss.block].ops.back()];
    loss_ =
        add_total("loss", emitter_.value_layout(loss.output, output_sharding(loss.rule, strategy)));
    emitter_.stage_program.loss = loss_.ref;
  }
  if (emitter_.options.balancing_loss > 0)
    emitter_.stage_program.balancing_loss =
        add_total("balancing loss", balancing_total_layout(emitter_)).ref;
  squared_norm_ = add_total("gradient norm", squared_norm_layout(emitter_));
  emitter_.stage_program.squared_gradient_norm = squared_norm_.ref;
}

void StageState::record_into(Task& task, const LayerRun& run) {
  emitter_.record_into(task.loops.emplace_back(
      run.block < 0 ? "" : plan_.graph.blocks[run.block].name, run.count, run.first_layer));
}

Operand StageState::add_total(const std::string& name, const TensorLayout& layout) {
  emitter_.set_label(name);
  const Operand total = emitter_.declare(
      layout, {.name = name, .region = Region::Persistent, .indexing = Indexing::None});
  emitter_.kernel(KernelKind::Zero, {}, {total});
  return total;
}

ParameterBucket StageState::add_bucket(std::vector<BucketMember> members, const LayerRun& run,
                                       bool is_duplicate) {
  const Graph& graph = plan_.graph;
  const bool labels = emitter_.options.labels_operators;
  emitter_.set_label(labels ? graph.full_name(members.front().tensor) +
                                  (members.size() == 1 ? "" : " and its bucket")
                            : "");
  const auto allocate = [&](const TensorLayout& layout, MemoryKind kind, Region region) {
    return emitter_.declare(layout, {.name = {},
                                     .kind = kind,
                                     .region = region,
                                     .indexing = run.block < 0 ? Indexing::None : Indexing::Layer,
                                     .copies = run.count});
  };
  const std::size_t first_buffer = emitter_.stage_program.buffers.size();
  const int zero = run.block < 0 ? std::min(1, plan_.layout.zero) : plan_.layout.zero;
  ParameterBucket bucket = allocate_bucket(std::move(members), zero, emitter_, allocate);
  bucket.decays = decays(graph.tensors[bucket.members.front().tensor], emitter_.options);
  add_unsplit_table(bucket, first_buffer, emitter_);
  if (emitter_.traits.foreach_optimizer && bucket.trained && bucket.optimizer == Optimizer::AdamW &&
      !bucket.moments.back().ref.on_host)
    update_scratch_bytes_ +=
        emitter_.stage_program.buffers[bucket.moments.back().ref.buffer].bytes * run.count;
  // Some frameworks free gradients after each step. With one micro-batch, the gradients then appear
  // only as the backward pass frees the activations, so they are scratch memory.
  const Layout& layout = plan_.layout;
  const bool is_transient = bucket.trained && !bucket.gradient.ref.on_host &&
                            layout.micro_batches == 1 && layout.pp == 1 &&
                            layout.zero < emitter_.traits.frees_gradients_below_zero;
  if (is_transient)
    emitter_.stage_program.buffers[bucket.gradient.ref.buffer].region = Region::Scratch;
  if (run.block < 0 && emitter_.traits.gathers_tied_twice)
    allocate(bucket.weight.layout, MemoryKind::Weights, Region::Persistent);
  if (emitter_.options.profiled_blocks != nullptr) return bucket;
  BucketEntry entry{{}, bucket.elements,   bucket.weight, bucket.master,
                    {}, bucket.zero_group, is_duplicate,  bucket.moments};
  if (bucket.trained) entry.gradient = bucket.own_part(bucket.gradient);
  entry.parameters.reserve(bucket.members.size());
  for (const auto& [index, sharding, start] : bucket.members) {
    const Tensor& tensor = graph.tensors[index];
    entry.parameters.push_back(
        {labels ? graph.full_name(index) : "", emitter_.value_layout(index, sharding), start,
         labels ? graph.checkpoint_view(index) : CheckpointView{}, run.first_layer, tensor.initial,
         tensor.deviation, tensor.is_adapter || (tensor.is_constant && !tensor.checkpoint)});
  }
  emitter_.stage_program.buckets.push_back(std::move(entry));
  return bucket;
}

void StageState::add_shared_parameter(int tensor, const std::vector<int>& holders) {
  const bool is_duplicate = holders.front() != stage_;
  const ParameterBucket bucket =
      add_bucket({{tensor, plan_.tensor_shardings[tensor].sharding}}, kNoLayers, is_duplicate);
  add_views(bucket, {bucket.weight, bucket.gradient}, emitter_, shared_);
  shared_buckets_.push_back(bucket);
  if (!bucket.trained) return;
  // Stages finish at different times, so tied weights are reduced last, where the stages must wait
  // for each other anyway.
  tied_.loops.emplace_back();
  emitter_.record_into(tied_.loops.back());
  lower_gradient_reduction(bucket, emitter_);
  lower_tied_sum(bucket, stage_, holders, emitter_);
  if (!is_duplicate) lower_square_sum(bucket, squared_norm_, emitter_);
  record_into(tasks_.update, kNoLayers);
  lower_update(bucket, squared_norm_, emitter_);
}

bool StageState::reduces_in_backward() const {
  const Layout& layout = plan_.layout;
  // For other frameworks, the overlap is already deducted from the reduction's price.
  return emitter_.options.reduce_in_backward && emitter_.traits.own_backend &&
         plan_.cluster.overlaps_communication() && layout.pp == 1 && layout.replicas() > 1 &&
         layout.zero < 2 && plan_.workload.offload != Offload::All;
}

std::vector<ParameterBucket> StageState::add_parameters(const LayerRun& run) {
  const Graph& graph = plan_.graph;
  std::map<std::tuple<BucketKind, int, bool>, std::vector<BucketMember>> kinds;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    const int block = emitter_.traits.wraps_module && is_of_root(graph, tensor) ? -1 : tensor.block;
    if (tensor.role != TensorRole::Parameter || block != run.block) continue;
    const Sharding& sharding = plan_.tensor_shardings[index].sharding;
    kinds[{bucket_kind(plan_, index, sharding),
           emitter_.options.bucket_for_each_parameter ? index : 0,
           decays(tensor, emitter_.options)}]
        .push_back({index, sharding});
  }
  std::vector<ParameterBucket> buckets;
  record_into(tasks_.reduce, run);
  record_into(tasks_.update, run);
  for (auto& [kind, members] : kinds) {
    const ParameterBucket& bucket =
        buckets.emplace_back(add_bucket(std::move(members), run, false));
    if (!bucket.trained) continue;
    emitter_.record_into(tasks_.reduce.loops.back());
    // A profile needs only a reader of the gradients, to keep them alive.
    const bool is_profile = emitter_.options.profiled_blocks != nullptr;
    if (!is_profile && !reduces_in_backward() && !emitter_.traits.wraps_module)
      lower_gradient_reduction(bucket, emitter_);
    lower_square_sum(bucket, squared_norm_, emitter_);
    if (is_profile) continue;
    emitter_.record_into(tasks_.update.loops.back());
    lower_update(bucket, squared_norm_, emitter_);
  }
  return buckets;
}

/// PyTorch's foreach update divides by the roots of all second moments at once.
void StageState::add_update_scratch() {
  if (update_scratch_bytes_ == 0) return;
  emitter_.record_into(*tasks_.update.loops.emplace(tasks_.update.loops.begin()));
  const Operand roots = occupy(static_cast<double>(update_scratch_bytes_), emitter_);
  emitter_.stage_program.buffers[roots.ref.buffer].kind = MemoryKind::Optimizer;
}

StageState::Tasks StageState::finish() && {
  add_update_scratch();
  std::ranges::move(tied_.loops, std::back_inserter(tasks_.reduce.loops));
  record_into(tasks_.reduce, kNoLayers);
  // Whether a module's loss and gradient norm are summed over the ranks is up to the user's loop.
  if (emitter_.traits.wraps_module) return std::move(tasks_);
  if (emitter_.stage_program.loss) {
    emitter_.set_label("loss");
    lower_sum_in_place(loss_, emitter_);
  }
  if (const std::optional<BufferRef> total = emitter_.stage_program.balancing_loss) {
    emitter_.set_label("balancing loss");
    lower_sum_in_place({*total, balancing_total_layout(emitter_)}, emitter_);
  }
  emitter_.set_label("gradient norm");
  lower_norm_sum(squared_norm_, emitter_);
  return std::move(tasks_);
}

void add_views(const ParameterBucket& bucket, const ValueAndGradient& whole, const Emitter& emitter,
               FixedTensors& tensors) {
  for (const BucketMember& member : bucket.members) {
    tensors[member.tensor] = {
        member_view(member, whole.value, emitter.value_layout(member.tensor, member.sharding)),
        member_view(member, whole.gradient,
                    emitter.gradient_layout(member.tensor, member.sharding))};
  }
}

}  // namespace tp_plan
