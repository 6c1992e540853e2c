#include "support/random_plan.hpp"

#include <random>

#include "core/arithmetic.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "models/fine_tuning.hpp"
#include "models/inference.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/strategies/choices.hpp"
#include "support/hybrid.hpp"

namespace tp_plan::testing {

Plan randomly_sharded(HandPlan hand, unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  const Graph& graph = hand.plan.graph;
  for (int op = 0; op < length(graph.ops); ++op) {
    hand.split(op, pick(all_shardings(hand.plan, factor_dims(graph.ops[op].rule),
                                      legal_placements(graph.ops[op].rule))));
  }
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.dims.empty() || random() % 2 == 0) continue;
    hand.shard(index, pick(all_shardings(hand.plan, tensor.dims, legal_tensor_placements(tensor))));
    hand.plan.tensor_shardings[index].regather = graph.can_regather(index) && random() % 2 == 0;
  }
  return hand.plan;
}

Plan random_plan(unsigned seed) {
  std::mt19937 random(~seed);
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  const Layout layout{pick(std::vector{1, 1, 2, 3}),
                      pick(std::vector<std::vector<int>>{{2}, {3}, {4}, {2, 2}, {3, 2}}),
                      pick(std::vector{1, 2})};
  HandPlan hand(seed % 2 == 0 ? small_gpt2() : small_llama(), layout,
                layout.micro_batches * (layout.dp + pick(std::vector{0, 1, 3})),
                pick(std::vector{5, 8, 12}));
  const Plan plan = randomly_sharded(hand, seed);
  return seed % 3 == 0 ? for_gpus(plan) : plan;
}

namespace {

class CombinedDraw {
 public:
  CombinedDraw(unsigned seed, bool is_hybrid)
      : seed_(seed), is_hybrid_(is_hybrid), random_(~seed), further_(seed) {}

  /// Nothing if the model does not suit the layout.
  std::optional<Plan> plan(int most_ranks) {
    Layout layout = grid(most_ranks);
    const int layers = cut_into_chunks(layout);
    Graph graph = model(layers - 2);
    if (graph.has_experts()) {
      layout.expert_tp = pick(divisors(layout.stage_size()));
      layout.ep = pick(divisors(layout.stage_size() / layout.expert_tp));
    }
    if (graph.has_experts() && layout.expert_tp == 1 && !is_tuned(graph) && further_() % 2 == 0)
      graph = fine_tuned(graph, {.lora_rank = 4, .lora_alpha = 6, .lora_on = {"all"}}, "model");
    layout.pipelines_inside = layout.cp == 1 && !graph.has_experts() && up_to(1) == 1;
    const int batch = layout.micro_batches * (layout.dp + up_to(2));
    const int seq_len = layout.attention_ring().size > 1 ? layout.cp * pick({4, 6, 8})
                                                         : (layout.cp * pick({5, 8})) + up_to(1);
    Plan plan = randomly_sharded({std::move(graph), layout, batch, seq_len}, random_());
    plan.workload.optimizer = up_to(3) == 0 ? Optimizer::Sgd : Optimizer::AdamW;
    plan.workload.tp_overlap = up_to(1) == 1;
    if (!plan_obstacle(plan).empty()) return std::nullopt;
    draw_savings(plan);
    return seed_ % 3 == 0 ? plan : for_gpus(plan);
  }

  /// Nothing if the layout does not suit the other plan's model and batch.
  std::optional<Plan> like(const Plan& other, int most_ranks) {
    Layout layout = grid(most_ranks);
    const int batch = other.workload.global_batch;
    if (cut_into_chunks(layout) != total_layers(other.graph) || batch % layout.micro_batches != 0 ||
        batch / layout.micro_batches < layout.dp)
      return std::nullopt;
    if (other.graph.has_experts()) layout.ep = pick(divisors(layout.stage_size()));
    Plan plan = randomly_sharded(
        {other.graph, layout, batch, static_cast<int>(other.workload.seq_len)}, random_());
    if (!plan_obstacle(plan).empty()) return std::nullopt;
    draw_savings(plan);
    plan.workload.optimizer = other.workload.optimizer;
    return plan;
  }

 private:
  int pick(const std::vector<int>& items) { return items[random_() % items.size()]; }
  int up_to(int most) { return static_cast<int>(random_() % (most + 1)); }

  static bool is_tuned(const Graph& graph) {
    return std::ranges::any_of(graph.tensors, &Tensor::is_adapter);
  }

  void draw_savings(Plan& plan) {
    Workload& workload = plan.workload;
    workload.chunked_loss = further_() % 3 == 0;
    if (further_() % 3 == 0)
      workload.offload = further_() % 2 == 0 ? Offload::Optimizer : Offload::All;
    workload.offload_activations =
        plan.layout.pp == 1 && plan.layout.recompute() == Recompute::Full;
    if (workload.optimizer == Optimizer::AdamW && further_() % 6 == 0)
      workload.optimizer = Optimizer::Muon;
  }

  Layout grid(int most_ranks) {
    Layout layout;
    do {
      const int tp = pick({1, 2, 3, 4});
      layout = {pick({1, 2, 3, 4}), tp == 4 ? std::vector{2, 2} : std::vector(tp > 1 ? 1 : 0, tp),
                pick({1, 2, 3, 5}), pick({1, 2, 2, 3, 4})};
      layout.cp = pick({1, 1, 2, 2, 3, 4});
    } while (layout.devices() > most_ranks);
    if (layout.cp > 1) layout.cp_exchange = static_cast<ContextExchange>(up_to(1));
    layout.schedule = layout.pp > 1 ? static_cast<Schedule>(up_to(3)) : Schedule::OneFOneB;
    if (layout.schedule == Schedule::Interleaved) layout.micro_batches = layout.pp * pick({1, 2});
    if (layout.pp > 1 && seed_ % 5 == 3) {
      layout.schedule = up_to(1) == 0 ? Schedule::ZeroBubbleV : Schedule::DualPipeV;
      if (layout.schedule == Schedule::DualPipeV) layout.micro_batches = (2 * layout.pp) + up_to(1);
    }
    layout.zero_shards = pick(divisors(layout.replicas()));
    layout.zero = layout.zero_shards > 1 ? 1 + up_to(2) : 0;
    return layout;
  }

  /// Returns the number of layers.
  int cut_into_chunks(Layout& layout) {
    int virtual_stages = layout.folds() ? 2 : 1;
    if (layout.interleaves()) virtual_stages = pick({2, 3});
    layout.chunks.assign(static_cast<std::size_t>(layout.pp) * virtual_stages, {1});
    const int layers = std::max(3, length(layout.chunks)) + up_to(3);
    for (int extra = layers - length(layout.chunks); extra > 0; --extra)
      ++layout.chunks[up_to(length(layout.chunks) - 1)].layers;
    for (Chunk& chunk : layout.chunks) {
      chunk.full = up_to(1) * up_to(chunk.layers);
      chunk.selective = up_to(1) * up_to(chunk.layers - chunk.full);
    }
    return layers;
  }

  Graph model(int layers) {
    if (is_hybrid_) {
      const Graph graph = small_hybrid(layers, seed_);
      return up_to(3) == 0 ? fine_tuned(graph, {.lora_rank = 4}, "model") : graph;
    }
    const Words families = {"mixtral", "qwen3_moe", "qwen2_moe"};
    Graph graph = seed_ % 4 == 0 ? small_gpt2(layers) : small_llama(6, 2, layers);
    if (seed_ % 4 > 1)
      graph = small_experts(families[up_to(2)], layers, pick({4, 5, 9}), 1 + up_to(2));
    const std::vector<FineTuning> tunings = {{.lora_rank = 3, .lora_alpha = 5},
                                             {.lora_rank = 2, .lora_on = {"v", "logits"}},
                                             {{"token_embedding", "*norm*", "*up*"}},
                                             {{"*embedding*", "decoder"}}};
    const int tuning = up_to(3 * length(tunings));
    return tuning < length(tunings) ? fine_tuned(graph, tunings[tuning], "model") : graph;
  }

  unsigned seed_;
  bool is_hybrid_;
  std::mt19937 random_;
  std::mt19937 further_;  // for the choices that leave the layout and the shardings free
};

Plan first_suitable(CombinedDraw draw, int most_ranks) {
  for (;;) {
    if (std::optional<Plan> plan = draw.plan(most_ranks)) return *std::move(plan);
  }
}

}  // namespace

Plan random_combined_plan(unsigned seed, int most_ranks) {
  return first_suitable({seed, false}, most_ranks);
}

Plan random_hybrid_plan(unsigned seed, int most_ranks) {
  return first_suitable({seed, true}, most_ranks);
}

Plan randomly_laid_out(const Plan& plan, unsigned seed, int most_ranks) {
  for (CombinedDraw draw(seed, false);;) {
    if (std::optional<Plan> other = draw.like(plan, most_ranks)) return *std::move(other);
  }
}

Plan random_serving_plan(const Graph& graph, Layout layout, int batch, unsigned seed,
                         const Inference& inference) {
  if (!graph.has_experts()) layout.ep = layout.expert_tp = 1;
  // The layouts are cut for two decoder layers, and the last stage takes any further ones.
  int cut = 0;
  for (const Chunk& chunk : layout.chunks) cut += chunk.layers;
  if (cut > 0) layout.chunks.back().layers += total_layers(graph) - cut;
  // With one token, no home can split the tokens.
  const Plan sharded = randomly_sharded(
      {for_inference(graph, "a test"), layout, layout.dp * layout.micro_batches}, seed);
  return with_layout(
      sharded, sharded.cluster,
      {.seq_len = inference.seq_len(), .global_batch = batch, .inference = inference}, layout);
}

std::vector<Layout> serving_layouts() {
  return {{.dp = 2, .tp_axes = {3}, .ep = 3, .expert_tp = 2, .prefill_batch = 2},
          {.tp_axes = {2, 2},
           .micro_batches = 2,
           .pp = 2,
           .chunks = {{2}, {2}},
           .ep = 4,
           .prefill_batch = 3},
          {.dp = 2,
           .tp_axes = {},
           .micro_batches = 2,
           .pp = 4,
           .chunks = {{1}, {1}, {1}, {1}},
           .ep = 2},
          {.tp_axes = {2}, .micro_batches = 5, .pp = 3, .chunks = {{1}, {2}, {1}}, .expert_tp = 2}};
}

Plan for_gpus(Plan plan, DType dtype) {
  plan.cluster = load_cluster("h100:" + std::to_string(plan.layout.devices()));
  plan.cluster.links[0].devices = 2;
  plan.workload.set_precision(dtype);
  return plan;
}

}  // namespace tp_plan::testing
