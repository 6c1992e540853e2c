#include "commands/run/recipe.hpp"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "commands/common/option_values.hpp"

namespace tp_plan {

OptionTable recipe_options(Recipe& recipe) {
  constexpr double kNearlyOne = 0.999999;
  DataOptions& data = recipe.data_options;
  OptimizerSettings& optimizer = recipe.optimizer;
  OptionTable table = {{"--seed", takes::seed(recipe.seed),
                        "For weights, tokens, shuffling, dropout and sampling (0)"}};
  const auto add = [&](const char* section, OptionTable entries) {
    std::ranges::move(in_section(section, std::move(entries)), std::back_inserter(table));
  };
  add("Data",
      {{"--data", takes::input(recipe.data, "FILE"),
        "JSON Lines of input_ids, or a .bin of Megatron or nanoGPT: a new batch at each step"},
       {"--pack", takes::on_or_off(data.packs),
        "Lay the sequences end to end, and do not pad them (on for a .bin)"},
       {"--truncate", takes::nothing(data.truncates),
        "Cut off sequences that are too long to be padded"},
       {"--shuffle", takes::nothing(data.shuffles),
        "Take each epoch in an order drawn from --seed"},
       {"--token-dtype", takes::one_of(data.token_type),
        "Of a bare .bin (the narrowest that holds the vocabulary)"}});
  add("Training",
      {{"--lr", takes::real_number(optimizer.learning_rate, 0, 1e30),
        "The learning rate, or its peak (0.001)"},
       {"--warmup-steps", takes::whole_number(recipe.warmup_steps, 0, kMostRunSteps),
        "Raise it from 0 over so many steps (0)"},
       {"--lr-decay", takes::one_of(recipe.decay), "How it falls after that (constant)"},
       {"--min-lr", takes::real_number(recipe.least_rate, 0, 1e30), "Where the decay ends (0)"},
       {"--total-steps", takes::whole_number(recipe.total_steps, 1, kMostRunSteps),
        "The length of the whole job, if this call is only a part of it"},
       {"--epochs", takes::real_number(recipe.epochs, 1e-9, 1e9),
        "Go through the data so many times in all (1)"},
       {"--adam-beta1", takes::real_number(optimizer.beta1, 0, kNearlyOne),
        "AdamW's decay of the first moment (0.9)"},
       {"--adam-beta2", takes::real_number(optimizer.beta2, 0, kNearlyOne),
        "And of the second (0.999)"},
       {"--adam-eps", takes::real_number(optimizer.epsilon, 1e-30, 1), "AdamW's epsilon (1e-8)"},
       {"--weight-decay", takes::real_number(optimizer.weight_decay, 0, 1e3),
        "Of AdamW and Muon (0.01)"},
       {"--decay-vectors", takes::on_or_off(recipe.decays_vectors),
        "Whether norms and biases decay too (on)"},
       {"--clip-grad-norm", takes::real_number(optimizer.max_gradient_norm, 1e-30, 1e30),
        "Clip the gradients to this norm"},
       {"--dropout", takes::nothing(recipe.dropout), "Apply the model's dropout"},
       {"--balancing-loss", takes::real_number(recipe.balancing_loss, 0, 1e3),
        "The weight of the experts' balancing loss (0)"}});
  for (OptionEntry& entry : table) {
    if (entry.name == "--epochs") entry.excludes = "--steps";
    entry.value.read_text = [&recipe, flag = entry.name, read = entry.value.read_text](
                                const std::string& name, const std::string& text) {
      read(name, text);
      recipe.given.insert(flag);
    };
  }
  return table;
}

Json recipe_json(Recipe recipe) {
  Json flags = Json::object();
  for (const OptionEntry& entry : recipe_options(recipe)) {
    for (const std::string& text : entry.value.write()) flags[entry.key()] = text;
  }
  return flags;
}

Recipe resumed_recipe(Recipe recipe, const JsonNode& saved) {
  const std::set<std::string> given = recipe.given;
  for (const OptionEntry& entry : recipe_options(recipe)) {
    const std::optional<JsonNode> value = saved.find(entry.key());
    if (value && !given.contains(entry.name)) entry.value.read_text(value->place(), value->text());
  }
  recipe.given = given;
  return recipe;
}

}  // namespace tp_plan
