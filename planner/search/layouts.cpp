#include "planner/search/layouts.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

void check_context(const SearchRequest& request) {
  const int cp = request.pins.cp.value_or(1);
  if (!context_exchanges(cp, request).empty()) return;
  const Layout layout{.tp_axes = {},
                      .cp = cp,
                      .cp_exchange = request.pins.cp_exchange.value_or(ContextExchange::AllToAll)};
  throw InputError(fmt::format("--cp {}: {}", cp,
                               context_obstacle(request.graph, request.workload.seq_len, layout)),
                   "change --cp, --cp-exchange or --seq-len");
}

std::string pinned_expert_obstacle(Layout layout, const SearchRequest& request) {
  layout.ep = request.pins.ep.value_or(1);
  layout.expert_tp = request.pins.expert_tp.value_or(1);
  return expert_obstacle(request.graph, layout);
}

void keep_pinned_experts(std::vector<Layout>& layouts, const SearchRequest& request) {
  const std::string obstacle = pinned_expert_obstacle(layouts.front(), request);
  std::erase_if(layouts, [&](const Layout& layout) {
    return !pinned_expert_obstacle(layout, request).empty();
  });
  if (!layouts.empty()) return;
  throw InputError(fmt::format("--ep {} and --expert-tp {}: {}", request.pins.ep.value_or(1),
                               request.pins.expert_tp.value_or(1), obstacle),
                   "lower them, or leave them out; they are carved out of a stage's devices");
}

void keep_pinned_zero_group(std::vector<Layout>& layouts, int group) {
  const int replicas = std::ranges::max(layouts, {}, &Layout::replicas).replicas();
  std::erase_if(layouts, [&](const Layout& layout) { return layout.replicas() % group != 0; });
  if (layouts.empty())
    throw InputError(fmt::format("--zero-group {} does not divide dp × cp, which is {} at most",
                                 group, replicas),
                     fmt::format("use one of {}", fmt::join(divisors(replicas), ", ")));
}

/// Why the target refuses the layout. For a run that really happened, the pinned choices are never
/// refused; only those left open can be.
std::string refusal(const Layout& layout, const SearchRequest& request, bool is_pinned) {
  return request.pins.was_run && is_pinned
             ? ""
             : target_obstacle(request.graph, request.target, request.workload, layout);
}

std::string target_refusal_of(Layout layout, const SearchRequest& request) {
  if (request.target->rules.any_layout) return "";
  const Pins& pins = request.pins;
  layout.zero = layout.replicas() > 1 ? pins.zero.value_or(0) : 0;
  layout.ep = pins.ep.value_or(1);
  layout.expert_tp = pins.expert_tp.value_or(1);
  std::string obstacle = refusal(layout, request, pins.tp && pins.pp);
  if (!obstacle.empty() || !pins.sequence_parallel || pins.was_run) return obstacle;
  return sequence_parallel_obstacle(request.graph, request.workload, layout,
                                    *pins.sequence_parallel);
}

/// Throws an error about the layout that comes closest to being accepted. It blames the batch if
/// another batch would do. Otherwise it names a rule that the pins break, rather than a degree that
/// only the search tried.
[[noreturn]] void fail_for_layouts(const std::vector<Layout>& layouts,
                                   const SearchRequest& request) {
  const int batch = request.workload.global_batch;
  const Pins& pins = request.pins;
  Layout plainest = std::ranges::max(layouts, {}, &Layout::dp);
  plainest.tp_axes = conventional_mesh(request.graph, request.target, pins.tp.value_or(1));
  plainest.pp = pins.pp.value_or(1);
  plainest.cp = pins.cp.value_or(1);
  // `layouts` lacks those with more replicas than sequences, so add the plainest one here.
  std::vector<Layout> wanted = layouts;
  const int replica = plainest.tp() * plainest.pp * plainest.cp;
  if (!pins.dp && request.cluster.devices % replica == 0)
    wanted.emplace_back(plainest).dp = request.cluster.devices / replica;
  SearchRequest evened = request;
  for (const Layout& layout : wanted) {
    const int unit = layout.dp * request.pins.micro_batch.value_or(1);
    evened.workload.global_batch = unit * layout.micro_batches;
    if (batch % unit == 0 || !target_refusal_of(layout, evened).empty()) continue;
    throw InputError(
        fmt::format("{} refuses this layout: dp = {} does not divide the global batch of {}",
                    request.target->title, layout.dp, batch),
        batch < unit ? fmt::format("use --global-batch {}", unit)
                     : fmt::format("use --global-batch {} or {}", batch / unit * unit,
                                   round_up(batch, unit)));
  }
  evened.workload.global_batch = plainest.dp * plainest.micro_batches;
  const std::string of_pins = target_refusal_of(plainest, evened);
  fail_for_target(of_pins.empty() ? target_refusal_of(layouts.front(), request) : of_pins, request);
}

void keep_target_layouts(std::vector<Layout>& layouts, const SearchRequest& request) {
  const auto is_refused = [&](const Layout& layout) {
    return !target_refusal_of(layout, request).empty();
  };
  if (std::ranges::all_of(layouts, is_refused)) fail_for_layouts(layouts, request);
  std::erase_if(layouts, is_refused);
}

[[noreturn]] void fail_without_layout(int devices, int global_batch, int layers, const Pins& pins) {
  if (pins.micro_batch > global_batch) {
    throw InputError(fmt::format("--micro-batch {} is more than --global-batch {}",
                                 *pins.micro_batch, global_batch),
                     "lower the one, or raise the other");
  }
  const int fixed = pins.tp.value_or(1) * pins.pp.value_or(1) * pins.cp.value_or(1);
  const int dp = pins.dp.value_or(pins.tp ? devices / fixed : 1);
  if (pins.dp && pins.tp && devices / (dp * *pins.tp) > layers) {
    throw InputError(fmt::format("--dp {} and --tp {} leave {} pipeline stages for {} layers", dp,
                                 *pins.tp, devices / (dp * *pins.tp), layers),
                     "leave one of them out, and it is derived");
  }
  if (global_batch < dp) {
    throw InputError(
        fmt::format(
            "--global-batch {} leaves some of the {} data-parallel ranks without a sequence",
            global_batch, dp),
        fmt::format("use a multiple of {}, or a larger --tp", dp));
  }
  if (pins.schedule && pins.pp > 1 && info_of(*pins.schedule).least_micro_batches > 0) {
    const std::int64_t count = std::int64_t{info_of(*pins.schedule).least_micro_batches} * *pins.pp;
    const std::int64_t least = count * dp * pins.micro_batch.value_or(1);
    if (global_batch < least)
      throw InputError(fmt::format("--schedule {} needs {} micro-batches on {} stages",
                                   name_of(*pins.schedule), count, *pins.pp),
                       fmt::format("use --global-batch {} or more, or a smaller --pp", least));
  }
  const bool interleaves =
      pins.schedule_interleaves() || (!pins.schedule_folds() && pins.virtual_stages > 1);
  const std::int64_t unit =
      std::int64_t{dp} * pins.micro_batch.value_or(1) * (interleaves ? pins.pp.value_or(1) : 1);
  throw InputError(
      fmt::format("--global-batch {} cannot be cut into micro-batches of {} on each of {} "
                  "data-parallel ranks{}",
                  global_batch, pins.micro_batch.value_or(1), dp,
                  interleaves ? ", in the groups of pp that interleaving needs" : ""),
      fmt::format("use a multiple of {}, such as {}", unit, round_up(global_batch, unit)));
}

std::vector<std::vector<int>> tp_meshes(int tp) {
  if (tp == 1) return {{}};
  std::vector<std::vector<int>> meshes = {{tp}};
  for (const int outer : divisors(tp)) {
    if (outer > 1 && outer < tp) meshes.push_back({outer, tp / outer});
  }
  return meshes;
}

/// Ranks get unequal shares of a micro-batch only where dp does not divide the global batch.
std::vector<int> micro_batch_counts(int dp, int global_batch, std::optional<int> micro_batch) {
  std::vector<int> counts;
  for (const int samples : divisors(global_batch)) {
    const bool is_even = samples % dp == 0 || global_batch % dp != 0;
    if (samples >= dp && is_even && (!micro_batch || *micro_batch == ceil_div(samples, dp))) {
      counts.push_back(global_batch / samples);
    }
  }
  return counts;
}

bool target_takes_experts(const Layout& layout, const SearchRequest& request) {
  // The layout may stand for several choices of dp and pp, so in training only its experts are
  // checked.
  const Layout experts{.dp = 1, .tp_axes = {}, .ep = layout.ep, .expert_tp = layout.expert_tp};
  return refusal(request.workload.inference ? layout : experts, request, request.pins.was_run)
      .empty();
}

bool target_takes_zero(const Layout& layout, const SearchRequest& request) {
  const Target& target = request.target;
  if (request.workload.offload == Offload::All && (layout.zero == 1 || layout.zero == 2))
    return false;
  if (target.rules.any_layout || layout.replicas() == 1) return true;
  const LayoutRules& rules = target.rules;
  if (layout.zero > 0 && layout.zero_shards < layout.replicas() && !request.pins.zero_group &&
      (!rules.hybrid_zero || request.pins.was_run))
    return false;
  return request.pins.zero ||
         (target_allows(target, &LayoutRules::zero, std::to_string(layout.zero)) &&
          (layout.pp == 1 || layout.zero <= rules.most_zero_in_pipeline) &&
          (!request.graph.has_experts() || layout.zero <= rules.most_zero_with_experts));
}

std::vector<Layout> all_grids(const SearchRequest& request) {
  const Pins& pins = request.pins;
  const int devices = request.cluster.devices;
  const auto allows = [](const std::optional<int>& pin, int degree) {
    return pin.value_or(degree) == degree;
  };
  std::vector<Layout> layouts;
  for (const int cp : divisors(devices)) {
    if (!allows(pins.cp, cp) || context_exchanges(cp, request).empty()) continue;
    for (const int tp : divisors(devices / cp)) {
      for (const int pp : divisors(devices / cp / tp)) {
        const int dp = devices / cp / tp / pp;
        if (allows(pins.tp, tp) && allows(pins.dp, dp) && allows(pins.pp, pp) &&
            pp <= total_layers(request.graph))
          add_layouts_of({.dp = dp, .tp_axes = {}, .pp = pp, .cp = cp}, tp, request, layouts);
      }
    }
  }
  return layouts;
}

/// Whether the pins and the target allow a schedule for a pipeline of so many stages.
bool may_choose(ScheduleChoice choice, int stages, const SearchRequest& request) {
  const Pins& pins = request.pins;
  const auto [schedule, virtual_stages] = choice;
  if (pins.schedule.value_or(schedule) != schedule ||
      pins.virtual_stages.value_or(virtual_stages) != virtual_stages)
    return false;
  const bool is_pinned = pins.schedule || pins.virtual_stages > 1;
  if (is_pinned && pins.was_run) return true;
  const Recompute least = pins.recompute.value_or(Recompute::None);
  return schedule_obstacle(request.target, schedule, stages, least).empty() &&
         (is_pinned || target_allows(request.target, &LayoutRules::schedules, name_of(schedule)));
}

/// `--virtual-stages` alone asks for interleaving, although a V has two chunks on a stage too.
bool can_fold(Schedule schedule, const Layout& layout, int layers, const SearchRequest& request) {
  const Pins& pins = request.pins;
  return (pins.schedule || !pins.virtual_stages) && 2 * layout.pp <= layers &&
         info_of(schedule).suits({layout.pp, 2, layout.micro_batches}) &&
         (pins.was_run || target_takes_chunks(request.graph, request.target, 2 * layout.pp));
}

}  // namespace

void add_layouts_of(Layout grid, int tp, const SearchRequest& request, std::vector<Layout>& layouts,
                    const std::function<bool(const Layout&)>& keeps) {
  const Pins& pins = request.pins;
  const int least_chunks =
      std::min(total_layers(request.graph), grid.pp * pins.virtual_stages.value_or(2));
  if (tp > 1) grid.tp_axes = {tp};
  std::vector<std::vector<int>> meshes;
  for (const int count :
       micro_batch_counts(grid.dp, request.workload.global_batch, pins.micro_batch)) {
    grid.micro_batches = count;
    if ((keeps && !keeps(grid)) || ((pins.schedule || pins.virtual_stages) &&
                                    schedules_for(grid, least_chunks, request).empty()))
      continue;
    if (meshes.empty())
      meshes =
          !request.target->rules.any_layout
              ? std::vector<std::vector<int>>{conventional_mesh(request.graph, request.target, tp)}
              : tp_meshes(tp);
    for (const std::vector<int>& axes : meshes) layouts.emplace_back(grid).tp_axes = axes;
  }
}

std::string pinned_obstacle(const Layout& layout, const SearchRequest& request) {
  if (layout.replicas() % request.pins.zero_group.value_or(1) != 0)
    return "--zero-group does not divide dp × cp";
  std::string obstacle = target_refusal_of(layout, request);
  if (!obstacle.empty() || (!request.pins.ep && !request.pins.expert_tp)) return obstacle;
  return pinned_expert_obstacle(layout, request);
}

bool divides_heads(const Graph& graph, int tp) {
  return std::ranges::all_of(graph.ops, [&](const Operator& op) {
    if (!op.has_heads()) return true;
    const Shape query = graph.shape_of(graph.tensors[op.output].dims);
    return element_count(query.slice(2, query.size() - 1)) % tp == 0;
  });
}

std::vector<Layout> list_layouts(const SearchRequest& request) {
  const Pins& pins = request.pins;
  const int devices = request.cluster.devices;
  const int global_batch = request.workload.global_batch;
  const int layers = total_layers(request.graph);
  check_degrees(devices, pins, request.may_idle);
  check_pipeline(layers, pins);
  check_context(request);
  std::vector<Layout> layouts = all_grids(request);
  // A pinned schedule asks for a pipeline, wherever there can be one.
  const auto has_pipeline = [](const Layout& layout) { return layout.pp > 1; };
  const bool has_room =
      pins.pp != 1 && layers > 1 &&
      devices > std::int64_t{pins.dp.value_or(1)} * pins.tp.value_or(1) * pins.cp.value_or(1);
  if (pins.wants_pipeline() && has_room && !layouts.empty() &&
      std::erase_if(layouts, std::not_fn(has_pipeline)) > 0 && layouts.empty()) {
    throw InputError(
        fmt::format("no pipeline suits the pinned schedule, with {} layers and --global-batch {}",
                    layers, global_batch),
        "each chunk needs a layer, interleaving a multiple of pp micro-batches, and dualpipe-v at "
        "least twice pp of them; or leave out "
        "--schedule and --virtual-stages");
  }
  // Pinned ZeRO asks for replicas, wherever there can be any.
  const auto has_replicas = [](const Layout& layout) { return layout.replicas() > 1; };
  if (pins.zero > 0 && std::ranges::any_of(layouts, has_replicas))
    std::erase_if(layouts, std::not_fn(has_replicas));
  if (layouts.empty()) fail_without_layout(devices, global_batch, layers, pins);
  if (pins.zero_group) keep_pinned_zero_group(layouts, *pins.zero_group);
  if (!request.target->rules.any_layout) keep_target_layouts(layouts, request);
  if (pins.ep || pins.expert_tp) keep_pinned_experts(layouts, request);
  std::ranges::stable_partition(layouts,
                                [](const Layout& layout) { return layout.tp_axes.size() < 2; });
  return layouts;
}

std::vector<ContextExchange> context_exchanges(int cp, const SearchRequest& request) {
  if (cp == 1) return {ContextExchange::Ring};
  std::vector<ContextExchange> exchanges;
  for (const ContextExchange exchange : {ContextExchange::AllToAll, ContextExchange::Ring}) {
    if (request.pins.cp_exchange.value_or(exchange) == exchange &&
        (request.pins.cp_exchange || request.pins.was_run ||
         target_allows(request.target, &LayoutRules::cp_exchanges, name_of(exchange))) &&
        context_obstacle(request.graph, request.workload.seq_len,
                         {.tp_axes = {}, .cp = cp, .cp_exchange = exchange})
            .empty())
      exchanges.push_back(exchange);
  }
  return exchanges;
}

std::vector<Layout> expert_meshes(const Layout& layout, const SearchRequest& request) {
  if (!request.graph.has_experts()) return {layout};
  std::vector<Layout> meshes;
  Layout each = layout;
  for (const int expert_tp : divisors(layout.stage_size())) {
    for (const int ep : divisors(layout.stage_size() / expert_tp)) {
      each.ep = request.pins.ep.value_or(ep);
      each.expert_tp = request.pins.expert_tp.value_or(expert_tp);
      if (each.ep == ep && each.expert_tp == expert_tp &&
          expert_obstacle(request.graph, each).empty() && target_takes_experts(each, request))
        meshes.push_back(each);
    }
  }
  return meshes;
}

std::vector<Layout> replica_arrangements(const Layout& layout, const SearchRequest& request) {
  const Cluster& cluster = request.cluster;
  const Pins& pins = request.pins;
  const bool has_one_order = layout.dp == 1 || layout.pp == 1 || layout.cp > 1 ||
                             request.graph.has_experts() || !request.target->rules.any_layout;
  const auto is_inner = [&](const Link& link) { return !cluster.spans_all(link); };
  std::vector<Layout> arranged;
  for (const bool inside : {false, true}) {
    // The order matters only if it decides who shares a fast link.
    if (inside && (has_one_order || std::ranges::none_of(cluster.links, [&](const Link& link) {
                     return is_inner(link) && link.devices > layout.tp();
                   })))
      break;
    Layout each = layout;
    each.pipelines_inside = inside;
    const bool may_repeat_all = pins.zero_group ? pins.zero_group == 1 : pins.zero.value_or(0) == 0;
    if (may_repeat_all || layout.replicas() == 1) arranged.push_back(each);
    // ZeRO shards over all replicas, or over those in one domain of a link.
    std::set<int, std::greater<>> groups = {layout.replicas()};
    for (const Link& link : cluster.links) {
      if (is_inner(link))
        groups.insert(
            std::gcd(layout.replicas(), std::max(1, link.devices / each.zero_group().stride)));
    }
    if (pins.zero_group) groups = {std::gcd(layout.replicas(), *pins.zero_group)};
    groups.erase(1);
    for (each.zero = 1; each.zero <= 3; ++each.zero) {
      for (const int shards : groups) {
        each.zero_shards = shards;
        if (pins.zero.value_or(each.zero) == each.zero) arranged.push_back(each);
      }
    }
  }
  std::erase_if(arranged, [&](const Layout& each) { return !target_takes_zero(each, request); });
  return arranged;
}

std::string launch_rule_against(const Layout& layout, bool sequence_parallel,
                                const SearchRequest& request) {
  return request.pins.was_run ? ""
                              : layout_obstacle(request.graph, request.platform(), request.workload,
                                                layout, sequence_parallel);
}

bool has_needless_cp(const Layout& layout, const SearchRequest& request) {
  const Pins& pins = request.pins;
  const int samples = request.workload.global_batch / layout.micro_batches;
  if (layout.cp == 1 || pins.cp || pins.dp || pins.micro_batch || !pins.strategies.empty() ||
      !pins.shardings.empty() || samples % layout.dp != 0)
    return false;
  const bool heads_divide = divides_heads(request.graph, layout.tp());
  // If tp does not divide the heads, it may need the samples to split attention evenly.
  const int micro_batch = samples / layout.dp;
  return std::gcd(micro_batch / (heads_divide ? 1 : std::gcd(micro_batch, layout.tp())),
                  layout.cp) > 1;
}

std::vector<ScheduleChoice> schedules_for(const Layout& layout, int layers,
                                          const SearchRequest& request) {
  constexpr auto kByPreference = [] {
    std::array<Schedule, kEnumSize<Schedule>> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Schedule>(i);
    std::ranges::sort(all, {}, [](Schedule schedule) { return info_of(schedule).preference; });
    return all;
  }();
  const Pins& pins = request.pins;
  std::vector<ScheduleChoice> scheduled;
  const auto add = [&](Schedule schedule, int virtual_stages) {
    const ScheduleChoice choice{schedule, virtual_stages};
    if (layout.pp == 1 || may_choose(choice, layout.pp, request)) scheduled.push_back(choice);
  };
  if (layout.pp == 1) {
    add(Schedule::OneFOneB, 1);
    return scheduled;
  }
  const bool was_interleaved =
      pins.was_run && (pins.schedule_interleaves() || pins.virtual_stages > 1);
  const bool can_interleave = was_interleaved || layout.micro_batches % layout.pp == 0;
  for (const Schedule schedule : kByPreference) {
    if (info_of(schedule).folds) {
      if (can_fold(schedule, layout, layers, request)) add(schedule, 2);
      continue;
    }
    if (!info_of(schedule).interleaves) {
      add(schedule, 1);
      continue;
    }
    for (int count = 2; can_interleave && count * layout.pp <= layers; ++count) {
      if (was_interleaved || target_takes_chunks(request.graph, request.target, count * layout.pp))
        add(schedule, count);
    }
  }
  return scheduled;
}

}  // namespace tp_plan
