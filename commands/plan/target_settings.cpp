#include "commands/plan/target_settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "cost/frameworks/settings.hpp"
#include "planner/fast_settings.hpp"

namespace tp_plan {
namespace {

/// The settings that `--set` may pin. A setting that the export cannot launch would be priced, and
/// then not hold.
std::vector<std::string> settable_keys(const Target& target) {
  std::vector<std::string> keys = target.rules.settable;
  if (!target.programs.empty() && target.setting("sharding").empty()) keys.emplace_back("program");
  return keys;
}

}  // namespace

Software with_settings(Software software, const std::vector<std::string>& settings) {
  if (settings.empty()) return software;
  const std::vector<std::string> keys = settable_keys(prior_target(software));
  Json stated = Json::object();
  for (const std::string& text : settings) {
    const std::size_t equals = text.find('=');
    if (equals == std::string::npos)
      throw InputError(fmt::format("--set {}: has no value", text),
                       "write KEY=VALUE, such as sharding=fsdp");
    const std::string key = replace_all(folded(text.substr(0, equals)), "-", "_");
    if (std::ranges::count(keys, key) == 0)
      throw InputError(fmt::format("--set {}: {} has no such setting", text, software.name),
                       keys.empty() ? "leave the flag out, or name the --target that has it"
                                    : suggest(key, keys));
    const std::string word = folded(text.substr(equals + 1));
    const bool is_on = word == "true" || word == "on";
    stated[key] = is_on || word == "false" || word == "off" ? Json(is_on) : Json(word);
  }
  read_settings({std::move(stated), "--set"}, software);
  return software;
}

void keep_pinned_graphs(SearchRequest& request) {
  if (!request.target->stated.contains("cuda_graphs")) return;
  const auto is_in_the_way = [&](Recompute level) {
    return !graphs_allow(level, request.graph, request.target);
  };
  if (const auto level = request.pins.recompute; level && is_in_the_way(*level))
    throw InputError(
        fmt::format("--set cuda_graphs=true: {} cannot replay layers under --recompute {}",
                    request.target->name, name_of(*level)),
        "leave one of the two out");
  Target narrowed = *request.target;
  for (const Recompute level : {Recompute::Selective, Recompute::Full}) {
    if (is_in_the_way(level)) std::erase(narrowed.rules.recompute, name_of(level));
  }
  request.target = SharedTarget(std::move(narrowed));
}

void keep_recomputed_experts(SearchRequest& request) {
  if (!request.target->is_on("recompute_experts")) return;
  if (!request.graph.has_experts() ||
      request.pins.recompute.value_or(Recompute::Selective) != Recompute::Selective)
    throw InputError("--set recompute_experts=true: that is selective checkpointing of experts",
                     "it needs a model that has some, and no other --recompute");
  request.pins.recompute = Recompute::Selective;
}

void keep_programs_with_settings(const Software& software, SearchRequest& request) {
  for (const auto& setting : software.settings) {
    const std::string& key = setting.first;
    const std::string& word = setting.second;
    // A program that cannot switch a setting can still be asked for the value that it has.
    const auto lacks_it = [&](const SharedTarget& each) {
      Software usual = software_of(each);
      usual.settings.erase(key);
      return std::ranges::count(each->rules.settable, key) == 0 &&
             prior_target(usual, request.cluster).setting(key) != word;
    };
    const std::string label = request.programs.front()->label();
    std::erase_if(request.programs, lacks_it);
    if (request.programs.empty())
      throw InputError(
          fmt::format("--set {}={}: {}, which this job needs, cannot do that", key, word, label),
          "leave that setting out");
  }
}

bool names_program(const std::string& setting) {
  const std::string text = folded(setting);
  return text.starts_with("sharding=") || text.starts_with("program=");
}

PlanOptions without_pins(PlanOptions options) {
  options.pins = {};
  options.strategies = options.shardings = {};
  std::erase_if(options.settings, names_program);
  return options;
}

void keep_stated_program(const Software& software, SearchRequest& request) {
  if (software.program.empty()) return;
  const Target first = *request.programs.front();
  std::vector<std::string> able;
  able.reserve(request.programs.size());
  for (const SharedTarget& each : request.programs) able.push_back(each->program);
  std::erase_if(request.programs,
                [&](const SharedTarget& each) { return each->program != software.program; });
  if (request.programs.empty())
    throw InputError(fmt::format("--set: {} can launch this job only{}", software.name,
                                 replace_all(first.aside, " with " + first.program + ",",
                                             " with " + join(able, " or ") + ",")),
                     "leave that setting out");
}

}  // namespace tp_plan
