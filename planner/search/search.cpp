#include "planner/search/search.hpp"

#include <fmt/format.h>

#include <set>
#include <span>

#include "core/arithmetic.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/bounds.hpp"
#include "planner/search/expert_bounds.hpp"
#include "planner/search/inner_search.hpp"
#include "planner/search/layout_bounds.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/pipeline_search.hpp"
#include "planner/serving/search.hpp"
#include "planner/target_rules.hpp"

// The jobs that lead to strategies. In order, they take up a tp mesh, a micro-batch size, a cp and
// a mesh of experts.
namespace tp_plan {
namespace {

/// A CPU's caches can favour them more, and measured timings need not improve with size.
constexpr double kLooseFloorMargin = 0.5;

/// The layouts of one tp mesh, by micro-batch size.
using MeshLayouts = std::map<int, std::vector<Layout>>;

/// An inner search that has a solution.
struct Solved {
  std::shared_ptr<InnerSearch> inner;
  std::shared_ptr<Variant> fastest;
};

struct Context {
  std::shared_ptr<Variant> variant;  // if it is possible
  double work_s = 0;
};

/// One choice of strategies under one form of cp.
struct Contexts {
  ContextExchange exchange{};
  std::map<int, Context> by_cp{};
};

/// Whether two tp axes do only what one of their joint size would.
bool acts_as_one_axis(const Plan& plan) {
  const auto is_alike = [&](const Sharding& sharding) {
    return sharding.size() < 2 || sharding[sharding.size() - 2] == sharding.back();
  };
  return plan.layout.tp_axes.size() == 2 && std::ranges::all_of(plan.strategies, is_alike) &&
         std::ranges::all_of(plan.homes, is_alike, &Home::sharding);
}

class Search {
 public:
  Search(const SearchRequest& request, const Reporter& reporter)
      : request_(request),
        reporter_(reporter),

        has_floors_(request.prune && request.cluster.overlaps_communication() &&
                    request.cluster.timings.empty()),
        hardware_(request.cluster),
        experts_(request, hardware_.strongest()),
        memory_(request),
        recompute_(request, hardware_, has_floors_),
        jobs_(request),
        bounds_(request, memory_, recompute_, experts_, jobs_, has_floors_),
        pipelines_(request, hardware_, recompute_, jobs_) {}

  SearchResult run() && {
    for (Layout& layout : list_layouts(request_)) {
      ++result_.layouts;
      if ((request_.prune && memory_.least_bytes(layout) > room_on(hardware_.strongest().device)) ||
          (has_floors_ && has_needless_cp(layout, request_)))
        continue;
      meshes_[layout.tp_axes][micro_batch_of(layout, request_.workload)].push_back(
          std::move(layout));
    }
    for (const auto& [axes, layouts] : meshes_) {
      if (axes.size() < 2 || request_.cluster.target)
        add_mesh(axes, axes.empty() ? 0 : recompute_.sample_seconds() / Layout{1, axes}.tp());
    }
    result_.ranked = std::move(jobs_).run();
    result_.simulated = pipelines_.simulated();
    return std::move(result_);
  }

 private:
  /// Queues a job for several layouts, as long as any of them could rank.
  template <class Job>
  void add_job(Layouts layouts, double work_s, Job job,
               const std::optional<ExpertDemand>& experts = {}) {
    jobs_.add(bounds_.least(layouts, work_s, experts), {}, [=, this] {
      if (std::isfinite(bounds_.least(layouts, work_s, experts))) job();
    });
  }

  /// With experts, a job that comes up waits once more, behind a bound that takes longer to find.
  template <class Job>
  void add_size_job(Layouts layouts, double work_s, double rest_s, Job job) {
    add_job(layouts, work_s, [=, this] {
      if (has_floors_ && request_.graph.has_experts()) {
        jobs_.add(bounds_.least_with_experts(layouts, rest_s), {}, job);
      } else {
        job();
      }
    });
  }

  static std::shared_ptr<Variant> variant_of(const InnerSearch& inner, const Solution& solution) {
    return std::make_shared<Variant>(std::make_shared<const Plan>(inner.plan_for(solution)));
  }

  std::optional<Solved> solve(const std::vector<int>& axes, int micro_batch) {
    reporter_.progress(fmt::format("searching strategies on mesh {}", ++result_.solved));
    const auto inner = std::make_shared<InnerSearch>(request_, axes, micro_batch);
    if (!inner->obstacle().empty()) return std::nullopt;
    const std::optional<Solution> fastest =
        inner->solver(inner->modes()[0]).fastest_within(INFINITY);
    if (!fastest) return std::nullopt;
    return Solved{inner, variant_of(*inner, *fastest)};
  }

  LayerWork total_of(Variant& variant) { return variant.work(hardware_.strongest()).total(); }

  /// The variant's layout on the widest stage that there could be.
  [[nodiscard]] Layout widest(const Variant& variant) const {
    Layout layout = variant.layout;
    layout.dp = request_.cluster.devices / request_.pins.pp.value_or(1) / layout.cp / layout.tp();
    return layout;
  }

  /// Of a micro-batch on one rank, without the experts.
  double rest_of(Variant& variant) {
    return total_of(variant).seconds() -
           experts_.local(variant.layout, variant.solved->micro_batch()).seconds;
  }

  /// The least time of a micro-batch, summed over the ranks of cp, on any mesh of experts.
  double least_work_s(Variant& variant) {
    double experts_s = INFINITY;
    for (const ExpertDemand& experts :
         experts_.demands(widest(variant), variant.solved->micro_batch()))
      experts_s = std::min(experts_s, experts.seconds);
    return (rest_of(variant) + experts_s) * variant.layout.cp;
  }

  double floor_of(Variant& variant) {
    return has_floors_ ? kFloorMargin * least_work_s(variant) : 0;
  }

  /// `sample_s` bounds the time of one sample in the whole model.
  void add_mesh(const std::vector<int>& axes, double sample_s) {
    double bound_s = INFINITY;
    for (const auto& [micro_batch, layouts] : meshes_.at(axes))
      bound_s = std::min(bound_s, bounds_.least(layouts, sample_s * micro_batch));
    jobs_.add(bound_s, {}, [this, axes] { take_up_mesh(axes); });
  }

  /// The largest micro-batches take the least time for each sample, which is a floor for the rest.
  void take_up_mesh(const std::vector<int>& axes) {
    const MeshLayouts& sizes = meshes_.at(axes);
    const int largest = sizes.rbegin()->first;
    const std::optional<Solved> solved = solve(axes, largest);
    if (axes.size() == 1)
      add_meshes_of_two_axes(axes[0], solved && has_floors_
                                          ? total_of(*solved->fastest).communication_s / largest
                                          : 0);
    if (!solved) return;
    take_up_size(*solved, sizes.at(largest));
    const double sample_s = floor_of(*solved->fastest) / largest;
    for (const auto& [micro_batch, layouts] : sizes) {
      if (micro_batch == largest) break;
      add_size_job(layouts, sample_s * micro_batch,
                   rest_of(*solved->fastest) * micro_batch / largest,
                   [=, this, size = micro_batch, own = Layouts(layouts)] {
                     if (const auto smaller = solve(axes, size)) take_up_size(*smaller, own);
                   });
    }
  }

  /// Two axes a×b send at least (a + b − 2) / (a·b − 1) of what one does, and compute no faster
  /// than the device's best products.
  void add_meshes_of_two_axes(int tp, double communication_s) {
    for (const auto& [axes, layouts] : meshes_) {
      if (axes.size() == 2 && axes[0] * axes[1] == tp)
        add_mesh(axes, has_floors_ ? (recompute_.sample_seconds() / tp) +
                                         (communication_s * (axes[0] + axes[1] - 2) / (tp - 1))
                                   : 0);
    }
  }

  void take_up_size(const Solved& solved, Layouts layouts) {
    add_size_job(layouts, floor_of(*solved.fastest), rest_of(*solved.fastest),
                 [=, this] { add_variants(solved, layouts); });
  }

  /// The mesh of one axis then has the same plan, unless a pin names two.
  [[nodiscard]] bool repeats_one_axis(const Plan& plan) const {
    return request_.prune && !request_.cluster.target && request_.pins.strategies.empty() &&
           request_.pins.shardings.empty() && acts_as_one_axis(plan);
  }

  /// The fastest strategies, and those that save memory more cheaply than recomputation does.
  void add_variants(const Solved& solved, Layouts layouts) {
    InnerSearch& inner = *solved.inner;
    std::map<std::vector<int>, std::shared_ptr<Variant>> seen;
    const auto take_up = [&](const Solution& solution) -> Variant& {
      const auto [entry, is_new] = seen.try_emplace(solution.values);
      if (is_new) {
        entry->second = seen.size() == 1 ? solved.fastest : variant_of(inner, solution);
        if (!repeats_one_axis(*entry->second->solved)) add_contexts(entry->second, layouts);
      }
      return *entry->second;
    };
    for (const std::optional<bool> mode : inner.modes()) {
      Solver& solver = inner.solver(mode);
      const std::optional<Solution> fastest = solver.fastest_within(INFINITY);
      if (!fastest) continue;
      Variant& variant = take_up(*fastest);
      const LayerWork total = total_of(variant);
      if (variant.layout.tp() == 1 || total.until_backward == 0 || request_.cluster.target)
        continue;
      if (const auto lean = solver.best_at_price(variant.layout.micro_batches * total.forward_s /
                                                 total.until_backward))
        take_up(*lean);
      const auto plain = std::ranges::find(layouts, 1, &Layout::pp);
      if (plain != layouts.end() && plain->cp == 1)
        add_exact_fit(solved.inner, mode, *plain, total.seconds());
    }
    result_.exact = result_.exact && inner.exact();
  }

  /// Without a pipeline, ZeRO or recomputation, memory is the inner search's own sum, and so it can
  /// meet the limit exactly.
  void add_exact_fit(const std::shared_ptr<InnerSearch>& inner, std::optional<bool> mode,
                     const Layout& layout, double micro_batch_s) {
    const Pins& pins = request_.pins;
    if ((pins.zero > 0 && layout.dp > 1) || pins.ep > 1 || pins.expert_tp > 1 ||
        pins.recompute.value_or(Recompute::None) != Recompute::None)
      return;
    const double bound_s = has_floors_ ? kFloorMargin * layout.micro_batches * micro_batch_s : 0;
    jobs_.add(bound_s, PlanKind(layout, mode), [=, this] {
      Solver& solver = inner->solver(mode);
      // Workspace is a maximum, not a sum, so the solver cannot count it. Where it makes a plan
      // overflow, the limit comes down by the excess.
      double limit = room_on(request_.cluster.device);
      for (int attempt = 0; attempt < kMaxRefits; ++attempt) {
        const std::optional<Solution> solution = solver.fastest_within(limit);
        if (!solution) break;
        const Cost& cost = solution->cost;
        if (!jobs_.is_open(std::max(cost.seconds - cost.communication_s, cost.communication_s / 2) *
                               kFloorMargin,
                           {layout, mode}))
          break;
        const std::vector<double> excess = pipelines_.simulate(inner->plan_for(*solution), layout);
        if (excess[0] <= 0) break;
        limit = cost.bytes - excess[0];
      }
      result_.exact = result_.exact && inner->exact();
    });
  }

  /// Those with the first one's cp.
  static Layouts first_cp(Layouts layouts) {
    return {layouts.begin(), std::ranges::upper_bound(layouts, layouts[0].cp, {}, &Layout::cp)};
  }

  void add_contexts(const std::shared_ptr<Variant>& variant, Layouts layouts) {
    if (layouts[0].cp == 1) {
      add_expert_meshes(variant, first_cp(layouts));
      layouts = layouts.subspan(first_cp(layouts).size());
    }
    for (const ContextExchange exchange : {ContextExchange::AllToAll, ContextExchange::Ring}) {
      if (request_.pins.cp_exchange.value_or(exchange) != exchange ||
          (!request_.pins.cp_exchange && !request_.pins.was_run &&
           !target_allows(request_.cluster, &LayoutRules::cp_exchanges, name_of(exchange))))
        continue;
      const auto contexts = std::make_shared<Contexts>(exchange);
      contexts->by_cp[1] = {variant, least_work_s(*variant)};
      for (Layouts rest = layouts; !rest.empty(); rest = rest.subspan(first_cp(rest).size()))
        add_cp(contexts, first_cp(rest), 1);
    }
  }

  /// The ranks of a cp have at least as much work between them as those of one that divides it. So
  /// each job raises the floor by one prime factor, from the cp that is `known`.
  void add_cp(const std::shared_ptr<Contexts>& contexts, Layouts layouts, int known) {
    const double floor_s =
        contexts->by_cp.at(known).work_s * (has_floors_ ? kFloorMargin : kLooseFloorMargin);
    add_job(layouts, floor_s, [=, this] {
      const int cp = known * divisors(layouts[0].cp / known)[1];
      const Context& context = context_at(*contexts, cp, known);
      if (cp < layouts[0].cp)
        add_cp(contexts, layouts, cp);
      else if (context.variant)
        add_expert_meshes(context.variant, layouts);
    });
  }

  const Context& context_at(Contexts& contexts, int cp, int divisor) {
    const auto [entry, is_new] = contexts.by_cp.try_emplace(cp);
    if (!is_new) return entry->second;
    const Variant& whole = *contexts.by_cp.at(1).variant;
    Layout layout = whole.layout;
    layout.cp = cp;
    layout.cp_exchange = contexts.exchange;
    const auto variant = std::make_shared<Variant>(whole, layout);
    if (!plan_obstacle(variant->work(hardware_.strongest()).plan()).empty())
      return entry->second = {nullptr, contexts.by_cp.at(divisor).work_s};
    return entry->second = {variant, least_work_s(*variant)};
  }

  void add_expert_meshes(const std::shared_ptr<Variant>& variant, Layouts layouts) {
    if (!request_.graph.has_experts()) {
      add_grids(variant, layouts);
      return;
    }
    const double rest_s = rest_of(*variant);
    for (const ExpertDemand& experts :
         experts_.demands(widest(*variant), variant->solved->micro_batch())) {
      Layout mesh = widest(*variant);
      mesh.ep = experts.ep;
      mesh.expert_tp = experts.expert_tp;
      add_job(
          layouts, kFloorMargin * (rest_s + experts.seconds) * mesh.cp,
          [=, this] {
            add_grids(
                mesh.ep * mesh.expert_tp == 1 ? variant : std::make_shared<Variant>(*variant, mesh),
                layouts, experts);
          },
          experts);
    }
  }

  void add_grids(const std::shared_ptr<Variant>& variant, Layouts layouts,
                 const ExpertDemand& experts = {}) {
    const double work_s = total_of(*variant).seconds();
    for (Layout grid : layouts) {
      grid.cp_exchange = variant->layout.cp_exchange;
      grid.ep = variant->layout.ep;
      grid.expert_tp = variant->layout.expert_tp;
      pipelines_.add(variant, grid, bounds_.demand_of(grid, work_s, experts),
                     bounds_.least({&grid, 1}, work_s * grid.cp, experts));
    }
  }

  const SearchRequest& request_;
  const Reporter& reporter_;

  bool has_floors_;
  Hardware hardware_;
  ExpertBounds experts_;
  std::map<std::vector<int>, MeshLayouts> meshes_;
  MemoryBound memory_;
  RecomputeBound recompute_;
  JobQueue jobs_;
  LayoutBounds bounds_;
  PipelineSearch pipelines_;

  SearchResult result_;
};

}  // namespace

SearchResult search(const SearchRequest& request, const Reporter& reporter) {
  if (request.workload.inference) return search_serving(request, reporter);
  return Search(request, reporter).run();
}

}  // namespace tp_plan
