#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/datasets/corpus.hpp"
#include "core/names.hpp"

namespace tp_plan {

enum class TokenType : std::uint8_t { Uint16, Uint32 };
constexpr auto enum_names(TokenType) { return name_list("uint16", "uint32"); }

/// The path without .bin or .idx, if it names a binary file of tokens, or is the prefix of one.
std::optional<std::string> token_file_prefix(const std::string& path);

/// PREFIX.bin, with Megatron's PREFIX.idx beside it, or with llm.c's header, or bare as nanoGPT
/// writes it. A bare file has `type`, by default the narrowest that holds the vocabulary.
std::unique_ptr<Corpus> open_token_file(const std::string& prefix, std::int64_t vocabulary,
                                        std::optional<TokenType> type);

}  // namespace tp_plan
