#pragma once

#include <memory>
#include <string>

#include "backend/datasets/corpus.hpp"
#include "backend/launch/world.hpp"

namespace tp_plan {

/// Lines of `{"input_ids": [...]}`, with optional `labels` and `attention_mask` as transformers has
/// them. All processes call this, and each checks a part of the file.
std::unique_ptr<Corpus> open_json_lines(const std::string& path, std::int64_t vocabulary,
                                        ProcessWorld& world);

}  // namespace tp_plan
