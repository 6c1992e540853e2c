#include "core/spelling.hpp"

#include <cctype>

namespace tp_plan {
namespace {

std::string bare(const std::string& word) {
  std::string letters = lower_case(word);
  std::erase_if(letters, [](unsigned char each) { return std::isalnum(each) == 0; });
  return letters;
}

}  // namespace

std::string read_spelling(const JsonNode& node, const std::vector<std::string>& words,
                          const std::map<std::string, std::string>& synonyms) {
  const std::string given = bare(node.text());
  if (const auto synonym = synonyms.find(given); synonym != synonyms.end()) return synonym->second;
  for (const std::string& word : words) {
    const std::string own = bare(word);
    const bool may_have_generation = std::isalpha(static_cast<unsigned char>(own.back())) != 0;
    if (given == own || (may_have_generation && given.starts_with(own) &&
                         given.find_first_not_of("v0123456789", own.size()) == std::string::npos))
      return word;
  }
  return words[node.one_of(words)];
}

}  // namespace tp_plan
