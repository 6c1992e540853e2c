#include "api/launchable.hpp"

#include <map>

#include "api/sizing.hpp"
#include "core/target.hpp"
#include "exports/export_plan.hpp"

namespace tp_plan {
namespace {

template <class Value>
bool pin_once(std::optional<Value>& pin, Value value) {
  if (!pin) pin = value;
  return pin == value;
}

bool pin_flag(const std::string& flag, const std::string& value, Pins& pins) {
  if (flag == "--sequence-parallel") return pin_once(pins.sequence_parallel, value == "on");
  const std::map<std::string, std::optional<int> Pins::*> degrees = {
      {"--tp", &Pins::tp}, {"--pp", &Pins::pp}, {"--cp", &Pins::cp}, {"--ep", &Pins::ep}};
  return degrees.contains(flag) && pin_once(pins.*degrees.at(flag), std::stoi(value));
}

/// False unless it adds a pin, and contradicts none.
bool pin_fix(const std::vector<std::string>& fix, Narrowing& narrowing) {
  std::vector<std::string>& flags = narrowing.flags;
  const std::size_t before = flags.size();
  for (std::size_t index = 0; index + 1 < fix.size(); index += 2) {
    if (!pin_flag(fix[index], fix[index + 1], narrowing.request.pins)) return false;
    if (std::ranges::count(flags, fix[index]) == 0)
      flags.insert(flags.end(), {fix[index], fix[index + 1]});
  }
  return flags.size() > before;
}

}  // namespace

std::optional<Narrowing> narrowed_for_export(const SearchRequest& request, const Finalist& best) {
  if (!request.cluster.target) return std::nullopt;
  const std::string& target = request.cluster.target->name;
  std::optional<Obstacle> obstacle = launch_obstacle(best.plan, target);
  if (!obstacle) return std::nullopt;
  Narrowing narrowing{request, best, obstacle->what(), {}};
  try {
    while (obstacle) {
      if (!pin_fix(obstacle->fix(), narrowing)) return std::nullopt;
      std::optional<Finalist> found = fastest_fit(narrowing.request);
      if (!found) return std::nullopt;
      narrowing.best = *std::move(found);
      obstacle = launch_obstacle(narrowing.best.plan, target);
    }
  } catch (const InputError&) {
    return std::nullopt;  // no layout meets all the pins
  }
  return narrowing;
}

}  // namespace tp_plan
