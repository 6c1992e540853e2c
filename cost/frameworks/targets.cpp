#include "cost/frameworks/targets.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "cost/data.hpp"
#include "cost/fits.hpp"
#include "cost/frameworks/settings.hpp"
#include "io/spelling.hpp"

namespace tp_plan {
namespace {

constexpr int kFirstYear = 2000;
constexpr int kLastYear = 9999;

const JsonNode& target_files() {
  static const JsonNode files = JsonNode::parse(targets_json(), "the targets");
  return files;
}

/// The leading numbers of a text such as "v0.11.0rc1".
std::vector<int> version_numbers(const std::string& version) {
  std::vector<int> numbers;
  for (const std::string& part : split(version.substr(version.starts_with('v') ? 1 : 0), '.')) {
    int number = 0;
    if (std::from_chars(part.data(), part.data() + part.size(), number).ec != std::errc()) break;
    numbers.push_back(number);
  }
  return numbers;
}

std::string word_of(const JsonNode& node) {
  return node.is_text() ? node.word() : node.value().dump();
}

void read_field(const JsonNode& node, bool& field) { field = node.boolean(); }
void read_field(const JsonNode& node, int& field) { field = node.count(0, kMaxDevices); }
void read_field(const JsonNode& node, std::vector<std::string>& field) {
  field.clear();
  for (const JsonNode& item : node.items()) field.push_back(word_of(item));
}
template <class Enum>
void read_field(const JsonNode& node, Enum& field) {
  field = node.choice<Enum>();
}

/// Reads the fields that an object states, and refuses any other key.
class FieldReader {
 public:
  explicit FieldReader(JsonNode node) : node_(std::move(node)) {}

  template <class Field>
  void operator()(const char* key, Field& field) {
    known_.emplace_back(key);
    if (const auto stated = node_.find(key)) read_field(*stated, field);
  }
  void finish() const { node_.allow_keys(known_); }

 private:
  JsonNode node_;
  std::vector<std::string> known_;
};

void read_traits(const JsonNode& node, Traits& traits) {
  FieldReader read(node);
  read("own_backend", traits.own_backend);
  read("static_arena", traits.static_arena);
  read("portable_attention", traits.portable_attention);
  read("softmax_batch_multiple", traits.softmax_batch_multiple);
  read("dropout", traits.dropout);
  read("joins_projections", traits.joins_projections);
  read("half_gradients", traits.half_gradients);
  read("casts_weights", traits.casts_weights);
  read("shards_in_pipeline", traits.shards_in_pipeline);
  read("shards_whole_experts", traits.shards_whole_experts);
  read("defers_gradients", traits.defers_gradients);
  read("frees_gradients_below_zero", traits.frees_gradients_below_zero);
  read("fp32_frozen_weights", traits.fp32_frozen_weights);
  read("gathers_tied_twice", traits.gathers_tied_twice);
  read("swaps_weights", traits.swaps_weights);
  read("splits_only_layers", traits.splits_only_layers);
  read("regathers", traits.regathers);
  read("gathers_keys", traits.gathers_keys);
  read("eager_modules", traits.eager_modules);
  read("wraps_module", traits.wraps_module);
  read("loss_chunks", traits.loss_chunks);
  read("pipelines_inside", traits.pipelines_inside);
  read("reads_in_chunks", traits.reads_in_chunks);
  read("keeps_activated_gate", traits.keeps_activated_gate);
  read("selective", traits.selective);
  read("recomputes_whole_layer", traits.recomputes_whole_layer);
  read("stage_rule", traits.stage_rule);
  read("splits_messages", traits.splits_messages);
  read("retains_graph", traits.retains_graph);
  read("batches_messages", traits.batches_messages);
  read("exchange_multiprocessors", traits.exchange_multiprocessors);
  read("passes_shared_tensors", traits.passes_shared_tensors);
  read("vocabulary_multiple", traits.vocabulary_multiple);
  read("pads_each_shard", traits.pads_each_shard);
  read("grouped_experts", traits.grouped_experts);
  read("graph_scope", traits.graph_scope);
  read("cast_bytes", traits.cast_bytes);
  read("keeps_quantised", traits.keeps_quantised);
  read("lists_up_to_zero", traits.lists_up_to_zero);
  read("splits_decoding", traits.splits_decoding);
  read("tabulates_rotary", traits.tabulates_rotary);
  read("pads_cache_groups", traits.pads_cache_groups);
  read("packed_expert_multiple", traits.packed_expert_multiple);
  read("widens_weights", traits.widens_weights);
  read("takes_views", traits.takes_views);
  read("mixes_prompts", traits.mixes_prompts);
  read("graphed_tokens", traits.graphed_tokens);
  read("looks_ahead", traits.looks_ahead);
  read("engine_all_reduce", traits.engine_all_reduce);
  read("master_weights", traits.master_weights);
  read("fp32_parameters", traits.fp32_parameters);
  read("fp32_adapters", traits.fp32_adapters);
  read("autocasts", traits.autocasts);
  read("mixes_shards", traits.mixes_shards);
  read("upcasts_unpacked", traits.upcasts_unpacked);
  read("fuses_norms", traits.fuses_norms);
  read("foreach_optimizer", traits.foreach_optimizer);
  read("buckets_gradients", traits.buckets_gradients);
  read("offloads_gradients", traits.offloads_gradients);
  read("pages_moments", traits.pages_moments);
  read("dequantises", traits.dequantises);
  read("packs_experts", traits.packs_experts);
  read("widens_adapter_inputs", traits.widens_adapter_inputs);
  read("flat_parameters", traits.flat_parameters);
  read("loads_packed_whole", traits.loads_packed_whole);
  read("loss_tile_tokens", traits.loss_tile_tokens);
  read("loss_tile_words", traits.loss_tile_words);
  read.finish();
}

void read_rules(const JsonNode& node, LayoutRules& rules) {
  FieldReader read(node);
  read("any_layout", rules.any_layout);
  read("nvidia_only", rules.nvidia_only);
  read("tasks", rules.tasks);
  read("degrees", rules.degrees);
  read("schedules", rules.schedules);
  read("recompute", rules.recompute);
  read("sequence_parallel", rules.sequence_parallel);
  read("cp_exchanges", rules.cp_exchanges);
  read("zero", rules.zero);
  read("features", rules.features);
  read("settable", rules.settable);
  read("schedules_with_overlap", rules.schedules_with_overlap);
  read("least_blocking_interleaved_pp", rules.least_blocking_interleaved_pp);
  read("least_zero_with_offload", rules.least_zero_with_offload);
  read("most_zero_in_pipeline", rules.most_zero_in_pipeline);
  read("most_zero_with_experts", rules.most_zero_with_experts);
  read("uneven_stages", rules.uneven_stages);
  read("hybrid_zero", rules.hybrid_zero);
  read("tp_overlap", rules.tp_overlap);
  read("recomputes_first_layers", rules.recomputes_first_layers);
  read("tp_above_kv_heads", rules.tp_above_kv_heads);
  read("uneven_widths", rules.uneven_widths);
  read("tied_in_pipeline", rules.tied_in_pipeline);
  read("shared_keys_in_pipeline", rules.shared_keys_in_pipeline);
  read("short_pipelines", rules.short_pipelines);
  read("carves_from_zero", rules.carves_from_zero);
  read("one_expert_split", rules.one_expert_split);
  read("one_degree", rules.one_degree);
  read("either_order", rules.either_order);
  read("empty_stages", rules.empty_stages);
  read("whole_nodes", rules.whole_nodes);
  read("whole_scale_blocks", rules.whole_scale_blocks);
  read("pipeline_or_sequence_parallel", rules.pipeline_or_sequence_parallel);
  read("most_zero_with_quantised", rules.most_zero_with_quantised);
  read("unsplit_quantisations", rules.unsplit_quantisations);
  read("families_without_tp", rules.families_without_tp);
  read("families_without_cp", rules.families_without_cp);
  read("families_with_ep", rules.families_with_ep);
  read("families_with_cut_blocks", rules.families_with_cut_blocks);
  read("operators_without_tp", rules.operators_without_tp);
  read("operators_without_cp", rules.operators_without_cp);
  read("operators_without_pp", rules.operators_without_pp);
  read("operators_without_expert_overlap", rules.operators_without_expert_overlap);
  read.finish();
}

/// Whether PyTorch has a grouped GEMM for the GPU. Elsewhere that operator loops over the groups.
bool has_grouped_gemm(const DeviceSpec& device) {
  return device.architecture == Architecture::Hopper ||
         device.architecture >= Architecture::Blackwell;
}

/// Builds a target from its data files. A file is applied after the one that it is `like`, and is
/// followed by those of its variants that apply.
class TargetBuilder {
 public:
  TargetBuilder(const Software& software, const Cluster& cluster)
      : software_(software),
        settings_{{"before_ampere", fmt::format("{}", is_before_ampere(cluster.device))},
                  {"grouped_gemm", fmt::format("{}", has_grouped_gemm(cluster.device))},
                  {"amd", fmt::format("{}", cluster.device.is_amd())},
                  {"nvlink", fmt::format("{}", has_nvlink(cluster))},
                  {"architecture", std::string(name_of(cluster.device.architecture))}} {}

  Target build(const std::string& own_file) && {
    target_.name = target_.title = software_.name;
    if (software_.year) target_.title += fmt::format("@{}", *software_.year);
    if (!software_.year && !software_.version.empty()) target_.title += "@" + software_.version;
    for (const Coefficient neutral : {Coefficient::ExpertArithmetic, Coefficient::UnfusedShare})
      target_.coefficients[ordinal(neutral)] = 1;
    std::vector<std::string> files = {own_file};
    while (const auto like = target_files()[files.front()].find("like"))
      files.insert(files.begin(), like->text());
    // Settings are collected first, because a generation's default settings decide which other
    // variants apply.
    for (const auto& [key, word] : software_.settings) settings_[key] = word;
    for (const std::string& file : files) for_each_part(file, &TargetBuilder::take_settings);
    for (const std::string& file : files) for_each_part(file, &TargetBuilder::take);
    Traits& traits = target_.traits;
    traits.flash_attention = settings_["flash_attention"] != "false";
    traits.half_gradients = settings_["grad_dtype"] != "fp32" || traits.half_gradients;
    traits.ends_take_layer_slot = settings_["ends_take_layer_slot"] == "true";
    traits.overlaps_messages = settings_["pipeline_overlap"] == "true";
    traits.overlaps_experts = settings_["expert_overlap"] == "true";
    traits.dispatcher =
        enum_from<Dispatcher>(settings_["moe_dispatcher"]).value_or(Dispatcher::AllToAll);
    target_.settings = std::move(settings_);
    target_.stated = software_.settings;
    return std::move(target_);
  }

 private:
  using Take = void (TargetBuilder::*)(const std::string&, const JsonNode&);

  void for_each_part(const std::string& file, Take take_part) {
    (this->*take_part)(file, target_files()[file]);
    for (const auto& [name, variant] : target_files()[file].members_of("variants")) {
      const JsonNode when = variant["when"];
      // A generation that differs only in its default settings is still today's software.
      const bool has_only_settings = variant.has("settings") && variant.members().size() == 2;
      if (!has_only_settings && ((when.has("until") && is_older(when, "until", "before")) ||
                                 (when.has("after") && is_older(when, "after", "from"))))
        target_.is_current = false;
      if (applies(when)) (this->*take_part)(fmt::format("{}/{}", file, name), variant);
    }
  }

  /// Whether the requested generation is an older one: up to and including the year under the key
  /// `year`, or before the version under the key `version`.
  [[nodiscard]] bool is_older(const JsonNode& when, const char* year, const char* version) const {
    if (software_.year) return *software_.year <= when[year].count(kFirstYear, kLastYear);
    return when.has(version) && !software_.version.empty() &&
           version_numbers(software_.version) < version_numbers(when[version].text());
  }

  [[nodiscard]] bool applies(const JsonNode& when) const {
    if (when.has("until") && !is_older(when, "until", "before")) return false;
    if (when.has("after") && is_older(when, "after", "from")) return false;
    return std::ranges::all_of(when.members(), [&](const auto& condition) {
      const std::string& key = condition.first;
      if (key == "until" || key == "before" || key == "after" || key == "from") return true;
      const auto setting = settings_.find(condition.first);
      std::vector<std::string> words = {word_of(condition.second)};
      if (condition.second.value().is_array()) read_field(condition.second, words);
      return setting != settings_.end() && std::ranges::count(words, setting->second) > 0;
    });
  }

  void take_settings(const std::string& /*owner*/, const JsonNode& part) {
    for (const auto& [key, value] : part.members_of("settings")) {
      if (!software_.settings.contains(key)) settings_[key] = word_of(value);
    }
  }

  void take(const std::string& owner, const JsonNode& part) {
    part.allow_keys({"about", "abstract", "like", "when", "settings", "traits", "rules", "figures",
                     "fixed", "variants", "programs"});
    if (const auto programs = part.find("programs")) read_field(*programs, target_.programs);
    if (const auto traits = part.find("traits")) read_traits(*traits, target_.traits);
    if (const auto rules = part.find("rules")) read_rules(*rules, target_.rules);
    for (const bool fitted : {true, false}) {
      for (const auto& [name, value] : part.members_of(fitted ? "figures" : "fixed")) {
        const auto coefficient =
            ordinal(JsonNode(Json(name), value.source()).choice<Coefficient>());
        target_.coefficients[coefficient] = value.number(0, 1e12);
        target_.owners[coefficient] = fitted ? owner : "";
      }
    }
  }

  const Software& software_;
  std::map<std::string, std::string> settings_;
  Target target_;
};

void set_generation(Software& software, const std::string& text) {
  const std::vector<int> numbers = version_numbers(text);
  if (numbers.size() == 1 && numbers[0] >= kFirstYear && numbers[0] <= kLastYear) {
    software.year = numbers[0];
  } else if (!numbers.empty()) {
    software.version = text;
  }
}

}  // namespace

std::vector<std::string> target_names() {
  std::vector<std::string> names = {Software{}.name};
  for (const auto& [name, file] : target_files().members()) {
    if (!file.has("abstract") && name != names[0]) names.push_back(name);
  }
  return names;
}

Software parse_software(const std::string& text, const std::string& where) {
  const std::vector<std::string> parts = split(folded(text), '@');
  Software software{parts[0]};
  if (std::ranges::count(target_names(), software.name) == 0)
    throw InputError(fmt::format("{}: there is no target '{}'", where, parts[0]),
                     suggest(parts[0], target_names()));
  if (parts.size() > 1) set_generation(software, parts[1]);
  if (parts.size() > 2 || (parts.size() == 2 && !software.year && software.version.empty()))
    throw InputError(fmt::format("{}: '{}' names no generation", where, text),
                     fmt::format("write {0}@2023 or {0}@0.6.1, or {0} for the newest", parts[0]));
  return software;
}

Software read_software(const JsonNode& node) {
  Software software{node["target"].word()};
  if (std::ranges::count(target_names(), software.name) == 0)
    node["target"].fail(
        fmt::format("'{}' is not known", software.name),
        "write generic for a trainer like Megatron; " + suggest(software.name, target_names()));
  if (const auto version = node.find("version")) set_generation(software, word_of(*version));
  if (const auto year = node.find("year")) software.year = year->count(kFirstYear, kLastYear);
  read_settings(node, software);
  return software;
}

Software software_of(const Target& target) {
  Software software = parse_software(target.title, "the target");
  software.program = target.program;
  software.settings = target.stated;
  return software;
}

std::string read_program(const JsonNode& node, const Software& software) {
  const std::vector<std::string> programs = prior_target(software).programs;
  if (programs.empty())
    node.fail("is stated for a target that is only one program", "leave it out");
  return programs[node.one_of(programs)];
}

Target prior_target(const Software& software, const Cluster& cluster) {
  Target target = TargetBuilder(software, cluster).build(software.name);
  if (const std::vector<std::string> programs = target.programs; !programs.empty()) {
    const std::string program = software.program.empty() ? programs[0] : software.program;
    // The target's own file describes its first program. Each other program has a file.
    if (program != programs[0])
      target = TargetBuilder(software, cluster).build(software.name + "-" + program);
    target.programs = programs;
    target.program = program;
  }
  target.coefficients[ordinal(Coefficient::Pace)] = 1;
  return target;
}

SharedTarget::SharedTarget() {
  static const SharedTarget native(prior_target({}));
  target_ = native.target_;
}

Platform natively(const Cluster& cluster) {
  static const SharedTarget native;
  return {cluster, native};
}

SharedTarget fitted_target(const Software& software, const Cluster& cluster) {
  Target target = prior_target(software, cluster);
  // The native backend has one generation, and its measurements calibrate the cluster itself.
  if (target.traits.own_backend) return {};
  const auto fitted = run_fit().find("targets");
  const auto own = cluster.target_factors.find(software.name);
  for (std::size_t index = 0; index < target.coefficients.size(); ++index) {
    const std::string name(name_of(static_cast<Coefficient>(index)));
    double& value = target.coefficients[index];
    if (const auto part = fitted ? fitted->find(target.owners[index]) : std::nullopt) {
      if (const auto coefficient = part->find(name)) value = coefficient->number(0, 1e12);
    }
    if (own != cluster.target_factors.end() && own->second.contains(name))
      value *= own->second.at(name);
  }
  return SharedTarget(std::move(target));
}

}  // namespace tp_plan
