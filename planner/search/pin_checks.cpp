#include "planner/search/pin_checks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <functional>
#include <ranges>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/target_features.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {

namespace {

using Degree = std::pair<const char*, std::optional<int>>;

std::array<Degree, 4> degrees_of(const Pins& pins) {
  return {{{"--dp", pins.dp}, {"--tp", pins.tp}, {"--pp", pins.pp}, {"--cp", pins.cp}}};
}

std::string degree_flags(const Pins& pins) {
  std::vector<std::string> flags;
  for (const auto& [flag, degree] : degrees_of(pins)) {
    if (degree) flags.push_back(fmt::format("{} {}", flag, *degree));
  }
  return join(flags, " and ");
}

void check_choice(const Target& target, const char* flag, std::string_view word,
                  std::vector<std::string> LayoutRules::* list) {
  if (target_allows(target, list, word)) return;
  const std::vector<std::string>& known = target.rules.*list;
  throw InputError(fmt::format("{} {}: {} has no such choice", flag, word, target.label()),
                   (known.empty() ? "leave the flag out" : "use " + join(known, " or ")) +
                       ", or another --target");
}

/// Refuses an overlap that `--set` demands, but that the job or the other pins rule out.
void check_overlap(const SearchRequest& request) {
  const Pins& pins = request.pins;
  // Whatever is not pinned is taken to suit.
  const Layout layout{.tp_axes = {},
                      .micro_batches = 2,
                      .chunks = {{1, pins.recompute == Recompute::Full ? 1 : 0}},
                      .zero = pins.zero.value_or(0),
                      .ep = pins.ep.value_or(2)};
  const std::string_view obstacle =
      expert_overlap_obstacle(request.graph, request.target, request.workload, layout);
  if (demands_expert_overlap(request.target) && !obstacle.empty())
    throw InputError(fmt::format("--set: for {}, {}", request.target->label(), obstacle),
                     "leave that setting out, and the overlap is used wherever it works");
}

void check_schedule(const SearchRequest& request) {
  const Pins& pins = request.pins;
  if ((!pins.schedule && pins.virtual_stages <= 1) || (!pins.pp && !pins.wants_pipeline())) return;
  const std::string obstacle = schedule_obstacle(
      request.target, pins.schedule.value_or(Schedule::Interleaved),
      pins.pp.value_or(request.cluster.devices), pins.recompute.value_or(Recompute::None));
  if (!obstacle.empty())
    throw InputError(fmt::format("for {}, {}", request.target->label(), obstacle),
                     "leave --schedule and --virtual-stages to the search");
}

}  // namespace

std::int64_t pinned_devices(const Pins& pins) {
  std::int64_t product = 1;
  for (const auto& [flag, degree] : degrees_of(pins))
    product = std::min<std::int64_t>(product * degree.value_or(1), kMaxDevices + 1);
  return product;
}

void check_enough_devices(int devices, const Pins& pins) {
  if (pinned_devices(pins) <= devices) return;
  throw InputError(
      fmt::format("{}: that takes more than the cluster's {} devices", degree_flags(pins), devices),
      "dp × tp × pp × cp is the count of devices used; lower one, or leave it out");
}

void check_degrees(int devices, const Pins& pins, bool may_idle) {
  for (const auto& [flag, degree] : degrees_of(pins)) {
    if (!degree || devices % *degree == 0) continue;
    throw InputError(
        fmt::format("{} {} does not divide the {} devices", flag, *degree, devices),
        fmt::format("use one of {}, or a cluster of {} devices", fmt::join(divisors(devices), ", "),
                    std::max(1, devices / *degree) * *degree));
  }
  // With dp, tp and pp all pinned, devices left over are more likely a mistake than a wish for cp.
  const std::int64_t pinned = pinned_devices(pins);
  if (devices % pinned != 0 || (!may_idle && pins.dp && pins.tp && pins.pp && pinned != devices)) {
    throw InputError(
        fmt::format("{} do not make the cluster's {} devices", degree_flags(pins), devices),
        "dp × tp × pp × cp is the device count; leave one of them out, and it is derived");
  }
}

void check_pipeline(int layers, const Pins& pins) {
  const std::int64_t chunks =
      std::int64_t{pins.pp.value_or(1)} *
      pins.virtual_stages.value_or(pins.schedule_interleaves() || pins.schedule_folds() ? 2 : 1);
  if (pins.pp > 1 && chunks > layers) {
    throw InputError(fmt::format("--pp {} makes {} chunks of a model that has {} layers, the "
                                 "embedding and the head counted",
                                 *pins.pp, chunks, layers),
                     "use a smaller --pp, or fewer virtual stages");
  }
  if (pins.pp != 1 && pins.schedule && pins.virtual_stages &&
      (pins.schedule_interleaves() ? pins.virtual_stages == 1
                                   : pins.virtual_stages != (pins.schedule_folds() ? 2 : 1))) {
    throw InputError(fmt::format("--schedule {} contradicts --virtual-stages {}",
                                 name_of(*pins.schedule), *pins.virtual_stages),
                     "the interleaved schedule has several virtual stages, zero-bubble-v and "
                     "dualpipe-v two, and the others one");
  }
}

void check_target_task(const SearchRequest& request) {
  check_choice(request.target, "--task", request.workload.inference ? "infer" : "train",
               &LayoutRules::tasks);
}

void check_target_pins(const SearchRequest& request) {
  const Target& target = request.target;
  if (const std::string flag = missing_feature(target, request.workload); !flag.empty())
    throw InputError(fmt::format("{}: {} cannot do that", flag, target.label()),
                     target.setting("sharding").empty()
                         ? "leave the flag out, or use --target transformers"
                         : "leave the flag out, or leave sharding and --zero to the search");
  const Pins& pins = request.pins;
  if (pins.zero && pins.zero_group && (pins.zero == 0) != (pins.zero_group == 1) && !pins.was_run)
    throw InputError(
        fmt::format("--zero-group {} contradicts --zero {}", *pins.zero_group, *pins.zero),
        "a group of 1 is --zero 0, and a larger one needs --zero 1, 2 or 3");
  if (target.rules.any_layout) return;
  const auto check = std::bind_front(check_choice, std::cref(target));
  check_target_task(request);
  if (pins.zero_group > 1 && !target.rules.hybrid_zero)
    throw InputError(fmt::format("--zero-group {}: {} always shards over all replicas",
                                 *pins.zero_group, target.label()),
                     "leave the flag out, or use another --target");
  if (pins.zero) check("--zero", std::to_string(*pins.zero), &LayoutRules::zero);
  if (pins.recompute) check("--recompute", name_of(*pins.recompute), &LayoutRules::recompute);
  if (pins.cp_exchange)
    check("--cp-exchange", name_of(*pins.cp_exchange), &LayoutRules::cp_exchanges);
  if (pins.pp != 1 && pins.schedule)
    check("--schedule", name_of(*pins.schedule), &LayoutRules::schedules);
  if (pins.pp != 1 && !pins.schedule && pins.virtual_stages > 1)
    check("--schedule", "interleaved", &LayoutRules::schedules);
  check_overlap(request);
  check_schedule(request);
  if (pins.tp != 1 && pins.sequence_parallel)
    check("--sequence-parallel", *pins.sequence_parallel ? "on" : "off",
          &LayoutRules::sequence_parallel);
  if (request.workload.tp_overlap && !target.rules.tp_overlap)
    throw InputError(fmt::format("--tp-overlap on: {} cannot do that", target.title),
                     "leave the flag out, or use another --target");
  if (!target.traits.wraps_module && (!pins.strategies.empty() || !pins.shardings.empty()))
    throw InputError(
        fmt::format("--strategy and --sharding: {} splits each operator in one way", target.title),
        "leave them out, or plan for --target native");
}

void fail_for_target(const std::string& obstacle, const SearchRequest& request) {
  constexpr int kMostOffers = 4;
  const int devices = request.cluster.devices;
  const auto is_taken = [&](int tp, int pp) {
    const Layout layout{
        .dp = 1, .tp_axes = {tp}, .micro_batches = request.workload.global_batch, .pp = pp};
    return pp <= total_layers(request.graph) &&
           target_obstacle(request.graph, request.target, request.workload, layout).empty();
  };
  std::vector<std::string> offers;
  const int wanted = request.pins.tp.value_or(1);
  for (const int tp : divisors(wanted) | std::views::reverse) {
    if (tp < wanted && is_taken(tp, wanted / tp) && length(offers) < kMostOffers)
      offers.push_back(fmt::format("--tp {} --pp {}", tp, wanted / tp));
  }
  for (int tp = wanted - 1; tp > 1; --tp) {
    if ((devices % tp != 0 && !request.may_idle) || !is_taken(tp, 1)) continue;
    offers.push_back(fmt::format("--tp {}", tp));
    break;
  }
  throw InputError(fmt::format("{} refuses this layout: {}", request.target->label(), obstacle),
                   offers.empty() ? "pin less, change the batch, or use another --target"
                                  : "it takes " + join(offers, "; or "));
}

}  // namespace tp_plan
