#include "planner/search/training/training_search.hpp"

#include <fmt/format.h>

#include <exception>
#include <ranges>
#include <set>
#include <span>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/expert_bounds.hpp"
#include "planner/search/training/grid_search.hpp"
#include "planner/search/training/smaller_layouts.hpp"
#include "planner/target_rules.hpp"

// The root of the search for training: the nodes that choose a tp mesh, a micro-batch size and the
// operators' strategies. GridSearch, PipelineSearch and CutSearch go on from there.
namespace tp_plan {
namespace {

/// The layouts of one tp mesh, by micro-batch size.
using MeshLayouts = std::map<int, std::vector<Layout>>;

/// An inner search that has a solution.
struct Solved {
  std::shared_ptr<InnerSearch> inner;
  std::shared_ptr<Variant> fastest;
  std::map<std::vector<int>, std::shared_ptr<Variant>> variants{};  // by their solutions' values
  double communication_s = INFINITY;  // the least that is exposed, with sequence parallelism or not
};

/// Whether two tp axes do only what one of their joint size would.
bool acts_as_one_axis(const Strategies& strategies) {
  const auto is_alike = [&](const Sharding& sharding) {
    return sharding.size() < 2 || sharding[sharding.size() - 2] == sharding.back();
  };
  return strategies.layout.tp_axes.size() == 2 &&
         std::ranges::all_of(strategies.of_operators, is_alike) &&
         std::ranges::all_of(strategies.of_tensors, is_alike, &TensorSharding::sharding);
}

class Search {
 public:
  Search(const Scope& scope, Traversal traversal, Ranking& ranking, SearchResult& effort,
         const Reporter& reporter)
      : scope_(scope),
        request_(scope.request),
        ranking_(ranking),
        effort_(effort),
        reporter_(reporter),
        has_floors_(request_.prune && request_.cluster.overlaps_communication()),
        hardware_(request_.cluster),
        experts_(request_, hardware_.strongest()),
        memory_(request_),
        recompute_(request_, hardware_, has_floors_),
        nodes_(ranking, traversal, request_.checker),
        zeros_(request_, memory_.state(), hardware_.strongest(), has_floors_),
        bounds_(request_, memory_, recompute_, experts_, zeros_, nodes_),
        cuts_(request_, hardware_, memory_, nodes_),
        pipelines_(request_, hardware_, recompute_, zeros_, bounds_, nodes_, cuts_),
        grids_(request_, hardware_, experts_, recompute_, bounds_, nodes_, pipelines_,
               has_floors_) {}

  /// Layouts on all devices come first, so that their best rules out most of those on fewer.
  void run() && {
    std::exception_ptr refusal;
    std::vector<Layout> layouts = full_layouts(scope_, refusal);
    bool has_layouts = !layouts.empty();
    ranking_.set_closed(!scope_.is_whole);
    search_among(std::move(layouts));
    for (const CountRange& counts : smaller_counts(scope_)) {
      if (!turn_to(counts)) break;
      layouts = smaller_layouts(request_, counts, [this](const Layout& layout) {
        return nodes_.is_open(grids_.arithmetic_seconds(layout));
      });
      has_layouts = has_layouts || !layouts.empty();
      search_among(std::move(layouts));
    }
    if (request_.may_idle) try_contenders_on_other_grids();
    effort_.simulated += cuts_.simulated();
    if (!has_layouts) std::rethrow_exception(refusal);
  }

 private:
  /// Moves on to a range of smaller device counts, whose plans must beat the best so far. Returns
  /// false if none on so few devices can.
  bool turn_to(CountRange counts) {
    ranking_.set_closed(true);
    const Overheads overheads(request_.platform(), false);
    nodes_.discount_bounds(overheads.jitter(counts.least) /
                           overheads.jitter(request_.cluster.devices));
    return nodes_.is_open(recompute_.sample_seconds() * request_.workload.global_batch /
                          counts.most);
  }

  void try_contenders_on_other_grids() {
    const int devices = request_.cluster.devices;
    if (!turn_to({(devices + 1) / 2, devices})) return;
    for (const std::shared_ptr<Variant>& variant : std::vector(cuts_.contenders())) {
      const std::vector<Layout> grids =
          smaller_grids(scope_, variant->layout, [&](const Layout& layout) {
            return micro_batch_of(layout, request_.workload) == variant->strategies->micro_batch;
          });
      effort_.layouts += length(grids);
      grids_.add_grids(variant, grids, {variant->layout.ep, variant->layout.expert_tp});
    }
    nodes_.run();
  }

  void search_among(std::vector<Layout> layouts) {
    const double room = MemoryBudget(request_.platform(), request_.headroom)
                            .most_bytes(hardware_.strongest().device);
    meshes_.clear();
    std::map<int, std::set<int>> stage_sizes;
    for (Layout& layout : layouts) {
      ++effort_.layouts;
      if ((request_.prune && memory_.least_bytes(layout) > room) ||
          (has_floors_ && has_needless_cp(layout, request_)))
        continue;
      stage_sizes[layout.tp()].insert(layout.stage_size());
      meshes_[layout.tp_axes][micro_batch_of(layout, request_.workload)].push_back(
          std::move(layout));
    }
    grids_.start_over(std::move(stage_sizes));
    for (const auto& [axes, own] : meshes_) {
      if (axes.size() < 2 || !request_.target->rules.any_layout)
        add_mesh(axes, least_sample_s(axes));
    }
    nodes_.run();
    ranking_.set_closed(true);
    for (const auto& [axes, sample_s] : std::exchange(challengers_, {})) add_mesh(axes, sample_s);
    nodes_.run();
  }

  /// A lower bound on the time of one sample, on a mesh that may not be solved yet. The mesh
  /// exposes at least as much communication as any tp that divides its own.
  [[nodiscard]] double least_sample_s(const std::vector<int>& axes) const {
    const int tp = Layout{1, axes}.tp();
    double least_s = 0;
    for (const auto& [known, seconds] : communication_s_) {
      if (tp % known == 0) least_s = seconds;
    }
    return (recompute_.sample_seconds() / tp) + (kFloorMargin * least_s);
  }

  std::shared_ptr<Variant> variant_of(InnerSearch& inner, const Solution& solution) {
    const Plan& plan = inner.plan_for(solution);
    std::shared_ptr<Specimen>& specimen = specimens_[plan.layout.tp_axes];
    if (!specimen) specimen = std::make_shared<Specimen>(plan, hardware_.kinds());
    return std::make_shared<Variant>(std::make_shared<const Strategies>(plan, specimen));
  }

  void add_fastest(Solved& solved, const std::shared_ptr<Variant>& variant) {
    const LayerWork own = grids_.total_of(*variant);
    solved.communication_s = std::min(solved.communication_s, own.communication_s);
    if (!solved.fastest || own.seconds() < grids_.total_of(*solved.fastest).seconds())
      solved.fastest = variant;
  }

  /// Null if there is no solution.
  Solved* solve(const std::vector<int>& axes, int micro_batch) {
    const auto [entry, is_new] = solved_[axes].try_emplace(micro_batch);
    Solved& solved = entry->second;
    if (is_new) {
      reporter_.progress(fmt::format("searching strategies on mesh {}", ++effort_.solved));
      solved.inner = std::make_shared<InnerSearch>(request_, axes, micro_batch);
      InnerSearch& inner = *solved.inner;
      if (!inner.obstacle().empty()) return nullptr;
      for (const std::optional<bool> mode : inner.modes()) {
        if (const auto fastest = inner.solver(mode).fastest_within(INFINITY))
          add_fastest(solved, solved.variants[fastest->values] = variant_of(inner, *fastest));
        // A first mode that is left open covers the others. A framework's two modes do not.
        if (!mode) break;
      }
    }
    return solved.fastest ? &solved : nullptr;
  }

  double floor_of(Variant& variant) {
    return has_floors_ ? kFloorMargin * grids_.least_work_s(variant) : 0;
  }

  /// `sample_s` bounds the time of one sample in the whole model.
  void add_mesh(const std::vector<int>& axes, double sample_s) {
    double bound_s = INFINITY;
    for (const auto& [micro_batch, layouts] : meshes_.at(axes))
      bound_s = std::min(bound_s, bounds_.least(layouts, {sample_s * micro_batch}));
    nodes_.add(Bound::Mesh, bound_s, {}, [this, axes] { take_up_mesh(axes); });
  }

  /// Solves the mesh for its largest micro-batch first. That takes the least time for each sample,
  /// and so gives a lower bound for the smaller sizes.
  void take_up_mesh(const std::vector<int>& axes) {
    const MeshLayouts& sizes = meshes_.at(axes);
    const std::map<int, Solved>& known = solved_[axes];
    const int largest = std::max(sizes.rbegin()->first, known.empty() ? 0 : known.rbegin()->first);
    Solved* const solved = solve(axes, largest);
    if (axes.size() == 1) {
      const double communication_s =
          solved != nullptr && has_floors_ ? solved->communication_s / largest : 0;
      communication_s_[axes[0]] = communication_s;
      add_meshes_of_two_axes(axes[0], communication_s);
    }
    if (solved == nullptr) return;
    const double sample_s = floor_of(*solved->fastest) / largest;
    if (axes.size() == 1) sample_s_[axes[0]] = sample_s;
    if (is_hopeless(axes, sample_s)) return;
    for (const auto& [micro_batch, layouts] : sizes | std::views::reverse) {
      if (micro_batch == largest) {
        take_up_size(*solved, layouts);
        continue;
      }
      grids_.add_node(Bound::MicroBatch, layouts, {sample_s * micro_batch},
                      {grids_.rest_of(*solved->fastest).work_s * micro_batch / largest},
                      [=, this, size = micro_batch, own = Layouts(layouts)] {
                        if (Solved* const smaller = solve(axes, size)) take_up_size(*smaller, own);
                      });
    }
  }

  /// Whether a mesh of two axes cannot take first place. Its gain over one axis is assumed to be
  /// greatest at the largest micro-batch, where the latency of its extra collectives counts least.
  [[nodiscard]] bool is_hopeless(const std::vector<int>& axes, double sample_s) const {
    const int tp = Layout{1, axes}.tp();
    const auto on_one_axis = sample_s_.find(tp);
    return has_floors_ && is_challenger(axes) && on_one_axis != sample_s_.end() &&
           !ranking_.is_within_reach(tp, sample_s / on_one_axis->second);
  }

  [[nodiscard]] bool is_challenger(const std::vector<int>& axes) const {
    return axes.size() == 2 &&
           axes != conventional_mesh(request_.graph, request_.target, axes[0] * axes[1]);
  }

  /// Two axes a×b send at least (a + b − 2) / (a·b − 1) of what one axis does, and compute no
  /// faster than the device's best GEMMs. They take ten times as long to solve. So unless the KV
  /// heads call for them, they wait until the other meshes are done, and must then beat the best of
  /// those.
  void add_meshes_of_two_axes(int tp, double communication_s) {
    for (const auto& [axes, layouts] : meshes_) {
      if (axes.size() != 2 || axes[0] * axes[1] != tp || !request_.target->rules.any_layout)
        continue;
      const double sample_s = has_floors_
                                  ? (recompute_.sample_seconds() / tp) +
                                        (communication_s * (axes[0] + axes[1] - 2) / (tp - 1))
                                  : 0;
      if (is_challenger(axes)) {
        challengers_.emplace_back(axes, sample_s);
      } else {
        add_mesh(axes, sample_s);
      }
    }
  }

  void take_up_size(Solved& solved, Layouts layouts) {
    grids_.add_node(Bound::MicroBatch, layouts, {floor_of(*solved.fastest)},
                    {grids_.rest_of(*solved.fastest).work_s},
                    [=, this, &solved] { add_variants(solved, layouts); });
  }

  /// Whether the plan can be skipped because the mesh of one axis has the same plan. That is not
  /// assumed if strategies or shardings are pinned, as a pin may name two axes.
  [[nodiscard]] bool repeats_one_axis(const Strategies& strategies) const {
    return request_.prune && request_.target->rules.any_layout &&
           request_.pins.strategies.empty() && request_.pins.shardings.empty() &&
           acts_as_one_axis(strategies);
  }

  /// The fastest strategies, and those that save memory more cheaply than recomputation does.
  void add_variants(Solved& solved, Layouts layouts) {
    InnerSearch& inner = *solved.inner;
    std::set<const Variant*> seen;
    const auto take_up = [&](const Solution& solution) -> Variant& {
      std::shared_ptr<Variant>& variant = solved.variants[solution.values];
      if (!variant) variant = variant_of(inner, solution);
      if (seen.insert(variant.get()).second && !repeats_one_axis(*variant->strategies))
        grids_.add_contexts(variant, layouts);
      return *variant;
    };
    for (const std::optional<bool> mode : inner.modes()) {
      Solver& solver = inner.solver(mode);
      const std::optional<Solution> fastest = solver.fastest_within(INFINITY);
      if (!fastest) continue;
      Variant& variant = take_up(*fastest);
      const LayerWork total = grids_.total_of(variant);
      if (variant.layout.tp() == 1 || total.until_backward == 0 ||
          !request_.target->rules.any_layout)
        continue;
      if (const auto lean = solver.best_at_price(variant.layout.micro_batches * total.forward_s /
                                                 total.until_backward))
        take_up(*lean);
      for (const Layout& layout : layouts) {
        if (layout.pp == 1 && layout.cp == 1)
          add_exact_fit(solved.inner, mode, layout, total.seconds(), variant.layout.micro_batches);
      }
    }
    effort_.exact = effort_.exact && inner.exact();
  }

  /// Without a pipeline, ZeRO or recomputation, memory is the inner search's own sum, and so it can
  /// meet the limit exactly.
  void add_exact_fit(const std::shared_ptr<InnerSearch>& inner, std::optional<bool> mode,
                     const Layout& layout, double micro_batch_s, int solved_micro_batches) {
    const Pins& pins = request_.pins;
    if ((pins.zero > 0 && layout.dp > 1) || pins.zero_group > 1 || pins.ep > 1 ||
        pins.expert_tp > 1 || pins.recompute.value_or(Recompute::None) != Recompute::None)
      return;
    const double bound_s = has_floors_ ? kFloorMargin * layout.micro_batches * micro_batch_s : 0;
    nodes_.add(Bound::ExactFit, bound_s, PlanKind(layout, mode), [=, this] {
      Solver& solver = inner->solver(mode);
      // Workspace is a maximum, not a sum, so the solver cannot count it. Where it makes a plan
      // overflow, the limit comes down by the excess.
      double limit = cuts_.rooms(layout, false)[0];
      for (int attempt = 0; attempt < kMaxRefits; ++attempt) {
        const std::optional<Solution> solution = solver.fastest_within(limit);
        if (!solution) break;
        const Cost& cost = solution->cost;
        // The solver priced a layout that may have fewer replicas, and so more micro-batches.
        const double least_s =
            std::min(1.0, static_cast<double>(layout.micro_batches) / solved_micro_batches) *
            std::max(cost.seconds - cost.communication_s, cost.communication_s / 2) * kFloorMargin;
        if (!nodes_.is_open(least_s, {layout, mode})) break;
        nodes_.claim(Bound::ExactFit, least_s);
        const double excess =
            cuts_.simulate(*variant_of(*inner, *solution)->strategies, layout).over_headroom[0];
        if (excess <= 0) break;
        limit = cost.bytes - excess;
      }
      effort_.exact = effort_.exact && inner->exact();
    });
  }

  const Scope& scope_;
  const SearchRequest& request_;
  Ranking& ranking_;
  SearchResult& effort_;
  const Reporter& reporter_;

  bool has_floors_;
  Hardware hardware_;
  ExpertBounds experts_;
  MemoryBound memory_;
  RecomputeBound recompute_;
  NodeQueue nodes_;
  ZeroChoices zeros_;
  LayoutBounds bounds_;
  CutSearch cuts_;
  PipelineSearch pipelines_;
  GridSearch grids_;

  // The layouts that are being searched, by tp mesh.
  std::map<std::vector<int>, MeshLayouts> meshes_;

  // Postponed meshes of two axes, and their bounds.
  std::vector<std::pair<std::vector<int>, double>> challengers_;

  // The fields from here on are caches that serve every device count.
  std::map<std::vector<int>, std::map<int, Solved>> solved_;         // by mesh and micro-batch size
  std::map<std::vector<int>, std::shared_ptr<Specimen>> specimens_;  // by mesh
  // The floor on one sample's time on a mesh of one axis, by tp.
  std::map<int, double> sample_s_;
  std::map<int, double> communication_s_;  // one sample's exposed communication, by tp
};

}  // namespace

void search_training(const Scope& scope, Ranking& ranking, SearchResult& effort,
                     const Reporter& reporter) {
  const Traversal traversal = scope.request.prune ? Traversal::BestFirst : Traversal::Exhaustive;
  Search(scope, traversal, ranking, effort, reporter).run();
  if (scope.request.checker == nullptr) return;
  Ranking unused(scope.request);
  SearchResult probed;
  Search(scope, Traversal::Probing, unused, probed, {}).run();
}

}  // namespace tp_plan
