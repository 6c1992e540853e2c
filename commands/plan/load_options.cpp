#include "commands/plan/load_options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "commands/common/option_values.hpp"
#include "commands/plan/request_trace.hpp"
#include "core/error.hpp"
#include "io/spelling.hpp"

namespace tp_plan {
namespace {

constexpr double kLeastRequestRate = 1e-6;
constexpr int kMostEngineSequences = 65536;

OptionTable engine_table(EnginePins& pins) {
  return {{"max_batched_tokens", takes::tokens(pins.batched_tokens), ""},
          {"max_sequences", takes::whole_number(pins.sequences, 1, kMostEngineSequences), ""},
          {"memory_share", takes::real_number(pins.memory_share, 0.01, 1), ""}};
}

OptionTable pool_table(PoolPins& pins) {
  OptionTable table = {{"tp", takes::count(pins.tp), ""},
                       {"pp", takes::count(pins.pp), ""},
                       {"dp", takes::count(pins.dp), ""},
                       {"ep", takes::count(pins.ep), ""},
                       {"expert_tp", takes::count(pins.expert_tp), ""},
                       {"replicas", takes::count(pins.replicas), ""}};
  for (OptionEntry& entry : engine_table(pins.engine)) table.push_back(std::move(entry));
  return table;
}

std::vector<std::string> names_in_table(const OptionTable& table) {
  std::vector<std::string> names;
  for (const OptionEntry& entry : table) names.push_back(entry.name);
  return names;
}

std::string key_of_assignment(const std::string& text) {
  return replace_all(folded(text.substr(0, text.find('='))), "-", "_");
}

/// Reads KEY=VALUE into the entry of that name.
void assign(const OptionTable& table, const std::string& flag, const std::string& text) {
  const std::string key = key_of_assignment(text);
  const auto entry = std::ranges::find(table, key, &OptionEntry::name);
  if (entry == table.end())
    throw InputError(fmt::format("{} {}: a pool has no '{}'", flag, text, key),
                     suggest(key, names_in_table(table)));
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos)
    throw InputError(fmt::format("{} {}: has no value", flag, text), "write KEY=VALUE");
  entry->value.read_text(fmt::format("{} {}", flag, key),
                         std::string(trimmed(text.substr(equals + 1))));
}

void read_members(const OptionTable& table, const JsonNode& object) {
  for (const OptionEntry& entry : table) {
    if (const auto stated = object.find(entry.name)) entry.value.read_json(*stated);
  }
}

/// KEY=VALUE between commas. A file of runs gives them as an object.
OptionValue pool_value(PoolPins& pins) {
  const auto from_text = [&pins](const std::string& flag, const std::string& given) {
    for (const std::string& part : split(given, ',')) assign(pool_table(pins), flag, part);
  };
  const auto from_json = [&pins, from_text](const JsonNode& node) {
    if (node.is_text()) {
      from_text(node.place(), node.text());
      return;
    }
    node.allow_keys(names_in_table(pool_table(pins)));
    read_members(pool_table(pins), node);
  };
  const auto to_text = [&pins] {
    std::vector<std::string> parts;
    for (const OptionEntry& entry : pool_table(pins)) {
      for (const std::string& value : entry.value.write())
        parts.push_back(fmt::format("{}={}", entry.name, value));
    }
    return parts.empty() ? parts : std::vector{join(parts, ",")};
  };
  return {"KEY=N,...", Arity::Repeated, from_text, from_json, to_text};
}

/// A run may also use GuideLLM's name for even arrivals.
OptionValue arrivals_value(std::optional<Arrivals>& arrivals) {
  const std::vector<std::string> names = {"poisson", "even", "burst"};
  OptionValue value = takes::one_of(arrivals, names);
  value.read_json = [&arrivals, names](const JsonNode& node) {
    arrivals = enum_from<Arrivals>(read_spelling(node, names, {{"constant", "even"}}));
  };
  return value;
}

/// Also takes the form p99.
OptionValue percentile_value(std::optional<double>& percentile) {
  OptionValue value = takes::real_number(percentile, 1, 99.9);
  value.placeholder = "P";
  value.read_text = [as_number = value.read_text](const std::string& name,
                                                  const std::string& given) {
    as_number(name, folded(given).starts_with('p') ? folded(given).substr(1) : given);
  };
  return value;
}

void refuse_together(bool has_both, const char* one, const char* other, const char* reason) {
  if (has_both)
    throw InputError(fmt::format("{} contradicts {}: {}", one, other, reason),
                     "leave one of them out");
}

Load traced_load(const PlanOptions& options, Load load) {
  const LoadOptions& given = options.load;
  const char* const arrives = "a trace says when its requests arrive";
  const char* const has_lengths = "a trace has the lengths of its requests";
  refuse_together(given.concurrency.has_value(), "--concurrency", "--trace", arrives);
  refuse_together(given.request_rate.has_value(), "--request-rate", "--trace", arrives);
  refuse_together(given.arrivals.has_value(), "--arrivals", "--trace", arrives);
  refuse_together(options.input_len.has_value(), "--input-len", "--trace", has_lengths);
  refuse_together(options.output_len.has_value(), "--output-len", "--trace", has_lengths);
  refuse_together(given.length_spread.has_value(), "--length-spread", "--trace", has_lengths);
  std::vector<ServedRequest> requests =
      given.known_trace
          ? *given.known_trace
          : read_request_trace(given.trace.name(), given.trace.unpacked_text(), given.requests);
  if (given.requests && std::cmp_less(*given.requests, requests.size()))
    requests.resize(*given.requests);
  double input = 0;
  double output = 0;
  for (const ServedRequest& request : requests) {
    input += static_cast<double>(request.input_len);
    output += static_cast<double>(request.output_len);
  }
  load.arrivals = Arrivals::Trace;
  load.requests = std::ssize(requests);
  load.input_len = std::llround(input / static_cast<double>(load.requests));
  load.output_len = std::llround(output / static_cast<double>(load.requests));
  load.trace = std::make_shared<const std::vector<ServedRequest>>(std::move(requests));
  return load;
}

}  // namespace

std::vector<SearchOption> load_options(PlanOptions& options) {
  LoadOptions& load = options.load;
  constexpr auto kMost = static_cast<int>(kMaxRequests);
  return {
      {"--request-rate", takes::real_number(load.request_rate, kLeastRequestRate, kMaxRequestRate),
       ActsOn::Load, "Requests a second; by default the highest rate that keeps the limits"},
      {"--concurrency", takes::whole_number(load.concurrency, 1, kMost), ActsOn::Load,
       "Users who each send a request when their last one is answered"},
      {"--arrivals", arrivals_value(load.arrivals), ActsOn::Load,
       "At random (poisson), evenly spaced, or all of --requests at once"},
      {"--requests", takes::whole_number(load.requests, 1, kMost), ActsOn::Load,
       "Of a whole run, such as a benchmark's; by default the load goes on"},
      {"--length-spread",
       takes::real_number(load.length_spread, 0, 1),
       {ActsOn::Load, {"0"}},
       "Lengths are uniform within their mean × (1 ± this)"},
      {"--trace", takes::input(load.trace, "FILE"), ActsOn::Load,
       "Arrival times and lengths of real requests, as CSV or JSON Lines"},
      {"--shared-prefix",
       takes::real_number(load.shared_prefix, 0, 1),
       {ActsOn::Load, {"0"}},
       "The share of each prompt that the prefix cache already holds"},
      {"--draft-tokens",
       takes::whole_number(load.draft_tokens, 0, kMaxDraftTokens),
       {ActsOn::Load, {"0"}},
       "Speculative decoding: the drafted tokens that each step checks"},
      {"--acceptance", takes::real_number(load.acceptance, 0, 1), ActsOn::Load,
       "The chance that a drafted token is accepted, if those before it were"},
      {"--seed", takes::whole_number(load.seed, 0, std::numeric_limits<int>::max()), ActsOn::Load,
       "Of the arrivals and lengths that are drawn (0)"},
      {"--percentile", percentile_value(load.percentile), ActsOn::Load,
       "The limits hold for this percentile of the requests, such as 99, and not for their mean"},
      {"--disaggregate",
       takes::on_or_off(load.disaggregate),
       {ActsOn::Load, {"off"}},
       "Separate pools for prefill and decoding; by default both ways are searched"},
      {"--prefill", pool_value(load.prefill), ActsOn::Load,
       "Pins of the prefill pool, such as tp=4,replicas=2; also pp, dp, ep and expert_tp"},
      {"--decode", pool_value(load.decode), ActsOn::Load, "Pins of the decoding pool"},
  };
}

Load load_of(const PlanOptions& options) {
  const LoadOptions& given = options.load;
  Load load{.requests = given.requests.value_or(0),
            .length_spread = given.length_spread.value_or(0),
            .shared_prefix = given.shared_prefix.value_or(0),
            .seed = static_cast<std::uint64_t>(given.seed.value_or(0))};
  if (given.has_trace()) return traced_load(options, load);
  if (!options.input_len || !options.output_len) fail_invariant("a load without its lengths");
  load.input_len = *options.input_len;
  load.output_len = *options.output_len;
  const char* const is_closed = "users in a closed loop wait for their answers";
  refuse_together(given.concurrency && given.request_rate, "--concurrency", "--request-rate",
                  is_closed);
  refuse_together(given.concurrency && given.arrivals, "--concurrency", "--arrivals", is_closed);
  if (given.concurrency) {
    load.arrivals = Arrivals::Closed;
    load.users = std::min(*given.concurrency, given.requests.value_or(*given.concurrency));
    return load;
  }
  load.arrivals = given.arrivals.value_or(Arrivals::Poisson);
  load.rate = given.request_rate.value_or(0);
  if (load.arrivals != Arrivals::Burst) return load;
  refuse_together(given.request_rate.has_value(), "--request-rate", "--arrivals burst",
                  "a burst arrives at once");
  if (!given.requests)
    throw InputError("--arrivals burst: has no size", "add --requests, such as --requests 500");
  return load;
}

Speculation speculation_of(const PlanOptions& options) {
  const LoadOptions& given = options.load;
  const int drafts = given.draft_tokens.value_or(0);
  if (drafts > 0 && !given.acceptance)
    throw InputError("--draft-tokens: the gain depends on how many drafts are accepted",
                     "add --acceptance, such as 0.7; an engine's log reports it");
  if (!given.draft_tokens && given.acceptance)
    throw InputError("--acceptance: there are no drafts to accept",
                     "add --draft-tokens, such as --draft-tokens 2");
  return drafts == 0 ? Speculation{} : Speculation{drafts, given.acceptance.value_or(0)};
}

LatencyLimits latency_limits_of(const PlanOptions& options) {
  return {options.max_first_token_s, options.max_token_s, options.load.percentile};
}

const std::vector<std::string>& engine_keys() {
  static const std::vector<std::string> keys = [] {
    EnginePins unused;
    return names_in_table(engine_table(unused));
  }();
  return keys;
}

EnginePins read_engine_pins(const JsonNode& object) {
  EnginePins pins;
  read_members(engine_table(pins), object);
  return pins;
}

EnginePins engine_pins_of(const PlanOptions& options) {
  EnginePins pins;
  for (const std::string& text : options.settings) {
    if (std::ranges::count(engine_keys(), key_of_assignment(text)) > 0)
      assign(engine_table(pins), "--set", text);
  }
  return pins;
}

std::vector<std::string> target_settings_of(const PlanOptions& options) {
  std::vector<std::string> settings = options.settings;
  const auto is_of_engine = [&](const std::string& text) {
    const bool is_limit = std::ranges::count(engine_keys(), key_of_assignment(text)) > 0;
    if (is_limit && !options.has_load())
      throw InputError(fmt::format("--set {}: only a server under a load has that limit", text),
                       "add --task serve, or leave it out");
    return is_limit;
  };
  std::erase_if(settings, is_of_engine);
  return settings;
}

}  // namespace tp_plan
