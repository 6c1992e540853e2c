#include "backend/runtime/kernel_call.hpp"
#include "backend/runtime/batch.hpp"

#include <cmath>

namespace tp_plan {

bool contributes(const KernelCall& call) {
  const AxisSet axes = axes_with(call.inputs[0].layout->sharding, {PlacementKind::Identical}) &
                       axes_with(call.outputs[0].layout->sharding, {PlacementKind::Partial});
  return call.mesh->group(axes).position(call.rank) == 0;
}

Box copied_part(const KernelCall& call) {
  Box part = intersect(call.inputs[0].box, call.outputs[0].box);
  part.present = part.present && contributes(call);
  return part;
}

void for_each_chunk(const KernelCall& call, const Shard& own, const Shard& packed,
                    const std::function<void(const Box&, std::int64_t, std::int64_t)>& visit) {
  const auto& options = options_of<PackOptions>(call);
  const TensorLayout other{own.dtype(), own.layout->shape, options.other, own.layout->on_experts};
  const std::int64_t size = packed.box.size() / options.group.size();
  std::int64_t start = 0;
  for (const int member : options.group.members(call.rank)) {
    visit(intersect(own.box, local_box(other, *call.mesh, member)), start, size);
    start += size;
  }
}

Shape broadcast_strides(const KernelCall& call, const Shard& large, const Shard& small) {
  const auto& places = options_of<DimensionMap>(call);
  const Shape own_strides = dense_strides(small.box.extent);
  Shape strides = Shape::filled(large.box.extent.size(), 0);
  for (int dim = 0; dim < places.size(); ++dim) strides[places[dim]] = own_strides[dim];
  return strides;
}

Shape permuted_strides(const KernelCall& call) {
  const Shape own_strides = dense_strides(call.inputs[0].box.extent);
  Shape strides;
  for (const int dim : options_of<DimensionMap>(call)) strides.push_back(own_strides[dim]);
  return strides;
}

DropoutMask dropout_mask(const KernelCall& call) {
  const auto& options = options_of<DropoutOptions>(call);
  return {options, *call.context,
          zigzag_of(call.inputs[0].layout->shape, options.batch_dim, options.seq_dim,
                    options.zigzag_ranks)};
}

AttentionOrigin attention_origin(const KernelCall& call) {
  const auto& options = options_of<AttentionOptions>(call);
  const auto& [ring, turn, exchanged_dim, exchanging] = options.part;
  const Shard& query = call.inputs[0];
  AttentionSize whole = attention_size(query.layout->shape, options);
  Shape offset = query.box.offset;
  if (exchanged_dim >= 0) {
    // The layout nests the tp shards inside the shards of the context-parallel exchange, but the
    // heads really nest the other way round.
    const std::int64_t extent = query.box.extent[exchanged_dim];
    const std::int64_t tp_shards = query.layout->shape[exchanged_dim] / extent / exchanging;
    const std::int64_t shard = offset[exchanged_dim] / extent;
    offset[exchanged_dim] = ((shard % tp_shards * exchanging) + (shard / tp_shards)) * extent;
  }
  if (ring.size > 1) whole.key_len = whole.seq *= 2;
  const int place = ring.coordinate(call.rank);
  const auto first_position = [&](int input, int holder) {
    const int half = call.kernel->inputs[input].later_half_below > place ? 1 : 0;
    return Zigzag{ring.size, whole.seq}(((2 * holder) + half) * query.box.extent[options.seq_dim]);
  };
  return {whole,
          (call.context->micro_batch * whole.batch) + offset[1 - options.seq_dim],
          offset[2],
          offset.size() > 4 ? offset[3] : 0,
          first_position(0, place),
          first_position(1, (place + ring.size - turn) % ring.size),
          call.context->layer};
}

SinkIndexing sink_indexing(const KernelCall& call) {
  const AttentionOrigin origin = attention_origin(call);
  const Box& sinks = call.inputs[2].box;
  const bool grouped = sinks.extent.size() > 1;
  const std::int64_t stride = grouped ? sinks.extent[1] : 1;
  return {((origin.kv_head - sinks.offset[0]) * stride) +
              (grouped ? origin.member - sinks.offset[1] : 0),
          stride, grouped ? call.inputs[0].box.extent[3] : 1};
}

WeightIndexing weight_indexing(const AttentionOrigin& origin) {
  const AttentionSize& whole = origin.whole;
  const Shape strides = dense_strides({1, whole.kv_heads, whole.group, whole.seq, whole.key_len});
  const Shape first = {origin.sample, origin.kv_head, origin.member, origin.query, origin.key};
  return {dot(first, strides), strides[0], strides[1], strides[2], strides[3]};
}

std::pair<int, int> own_experts(const KernelCall& call) {
  const RankStride holders = options_of<RouteOptions>(call).holders;
  const std::int64_t experts = call.inputs[0].box.extent.back();
  const int place = holders.coordinate(call.rank);
  return {place * experts / holders.size, (place + 1) * experts / holders.size};
}

AdamWStep::AdamWStep(const KernelCall& call) : unscale(1 / call.context->gradient_scale) {
  const StepContext& context = *call.context;
  const auto* const decayed = std::get_if<ScaleOptions>(&call.kernel->options);
  const OptimizerSettings& settings = context.optimizer;
  const auto single = [](double value) { return static_cast<float>(value); };
  max_norm = single(settings.max_gradient_norm.value_or(INFINITY));
  learning_rate = single(settings.learning_rate);
  first_share = single(1 - settings.beta1);
  second_share = single(1 - settings.beta2);
  decay = single(1 - (settings.learning_rate * settings.weight_decay *
                      (decayed != nullptr ? decayed->scale : 1)));
  rate = single(settings.learning_rate / (1 - std::pow(settings.beta1, context.update)));
  unbias = single(1 / std::sqrt(1 - std::pow(settings.beta2, context.update)));
  epsilon = single(settings.epsilon);
}

}  // namespace tp_plan
