#include "models/ops/equation.hpp"

#include <algorithm>
#include <cctype>
#include <tuple>

namespace tp_plan {
namespace {

bool has_letter(const std::string& term, char letter) {
  return term.find(letter) != std::string::npos;
}

/// The letters of each input, and then of the output.
std::vector<std::string> read_terms(const Definition& def) {
  const JsonNode equation = def.node["equation"];
  const bool is_matmul = def.op.kind == OpKind::Matmul;
  std::string text = equation.text();
  std::erase(text, ' ');
  const std::vector<std::string> terms = split(replace_all(text, "->", ","), ',');
  const auto is_sound = [&](const std::string& term) {
    const bool must_recur = is_matmul || (&term == &terms.back() && !def.node.has("dims"));
    return !term.empty() && term.size() <= kMaxRank && std::ranges::all_of(term, [&](char letter) {
      return std::isalpha(static_cast<unsigned char>(letter)) != 0 &&
             std::ranges::count(term, letter) == 1 &&
             (!must_recur || std::ranges::count(text, letter) >= 2);
    });
  };
  if (terms.size() == def.op.inputs.size() + 1 && text.ends_with("->" + terms.back()) &&
      std::ranges::count(text, '>') == 1 && std::ranges::all_of(terms, is_sound))
    return terms;
  if (is_matmul)
    equation.fail("is not a product of two tensors",
                  R"(write it as "bsh,hf->bsf": each letter in two or three terms, once in each)");
  equation.fail(fmt::format("does not describe {} inputs and an output", def.op.inputs.size()),
                R"(write it as "bsh,h->bsh": a term for each input, with a letter for each of its )"
                "dimensions, and only such letters in the output");
}

std::string read_whole_letters(const Definition& def) {
  const auto stated = def.node.find("whole");
  if (!stated) return "";
  const std::string letters = stated->text();
  for (const char letter : letters) {
    if (std::isalpha(static_cast<unsigned char>(letter)) == 0 ||
        !has_letter(def.node["equation"].text(), letter))
      stated->fail(fmt::format("'{}' is no letter of the equation", letter),
                   R"(list the letters that cannot be split, as in "hd")");
  }
  return letters;
}

void check_batch(const Definition& def) {
  const Dims dims = factor_dims(def.rule);
  const int batch = dims.index_of(kBatchDim);
  if (batch < 0) return;
  if (std::ranges::count(dims, kBatchDim) > 1 || !def.rule.output.contains(batch)) {
    def.node["equation"].fail("mixes the samples of a batch, so micro-batches would change it",
                              "give batch one letter, and keep it in the output");
  }
  if (def.rule.factors[batch].kind != FactorKind::Free)
    def.node["whole"].fail("names the batch, which micro-batches and replicas must split",
                           "leave its letter out");
}

}  // namespace

void define_by_equation(const Definition& def) {
  def.require_ids_at(-1);
  const std::vector<std::string> terms = read_terms(def);
  const std::string whole = read_whole_letters(def);
  const auto kind_of = [&](char letter) {
    if (has_letter(whole, letter)) return FactorKind::Unsplittable;
    return has_letter(terms.back(), letter) ? FactorKind::Free : FactorKind::Reduced;
  };
  std::string letters;
  for (int input = 0; def.has_input(input); ++input) {
    const Dims& dims = def.input(input).dims;
    def.require(length(terms[input]) == dims.size(), input,
                fmt::format("the equation gives it {} dimensions", terms[input].size()));
    Dims& factors = def.rule.inputs.emplace_back();
    for (int i = 0; i < dims.size(); ++i) {
      const char letter = terms[input][i];
      if (!has_letter(letters, letter)) {
        letters += letter;
        std::ignore = def.add_factors({dims[i]}, kind_of(letter));
      }
      factors.push_back(static_cast<int>(letters.find(letter)));
      def.require(def.rule.factors[factors.back()].dim == dims[i], input,
                  fmt::format("'{}' must stand for the same dimension in all inputs", letter));
    }
  }
  const std::string& result = terms.back();
  const Dims stated = def.node.has("dims") ? def.read_dims("dims") : Dims{};
  for (int i = 0; i < length(result); ++i) {
    if (!has_letter(letters, result[i]) && i < stated.size()) {
      letters += result[i];
      std::ignore = def.add_factors({stated[i]}, kind_of(result[i]));
    }
    if (has_letter(letters, result[i]))
      def.rule.output.push_back(static_cast<int>(letters.find(result[i])));
  }
  Dims dims;
  for (const int factor : def.rule.output) dims.push_back(def.rule.factors[factor].dim);
  if (def.node.has("dims") && (dims != stated || dims.size() != length(result)))
    def.node["dims"].fail("does not match the equation",
                          "name the dimension behind each letter of the output");
  check_batch(def);
}

}  // namespace tp_plan
