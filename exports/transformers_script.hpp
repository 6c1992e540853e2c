#pragma once

#include <optional>
#include <string>

#include "exports/transformers_choices.hpp"

namespace tp_plan {

/// The folder or the Hub id that the script loads by default, if the plan knows one.
std::optional<std::string> default_checkpoint(const Export& request, const TrainerChoices& choices);

/// The keywords of TRL's config, with DeepSpeed's config among them.
Json training_arguments(const Export& request, const TrainerChoices& choices);

/// Such as "bfloat16".
std::string torch_dtype_name(DType dtype);

/// The keywords of PEFT's LoraConfig, for a model with adapters.
Json lora_arguments(const ModelFacts& model);

/// The script's code, from its imports on.
std::string trl_script(const Export& request, const TrainerChoices& choices);

}  // namespace tp_plan
