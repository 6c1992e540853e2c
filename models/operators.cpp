#include "models/operators.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <tuple>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

Dims iota_dims(int first, int last) {
  Dims list;
  for (int i = first; i < last; ++i) list.push_back(i);
  return list;
}

Dims last_dims(const Dims& dims, int count) {
  return dims.slice(std::max(0, dims.size() - count), dims.size());
}

/// An operator being defined, with the checks that all rules share.
class Definition {
 public:
  Definition(Operator& op, const Graph& graph, const JsonNode& node)
      : op(op), rule(op.rule), attributes(op.attributes), graph(graph), node(node) {}

  void takes(int least, int most, std::string_view inputs, std::vector<std::string> keys) const {
    if (length(op.inputs) < least || length(op.inputs) > most) {
      node["inputs"].fail(fmt::format("names {} tensors", op.inputs.size()),
                          fmt::format("{} takes {}", name_of(op.kind), inputs));
    }
    keys.insert(keys.end(), {"name", "op", "inputs"});
    node.allow_keys(keys);
    rule.keeps_input.assign(op.inputs.size(), false);
  }

  [[nodiscard]] const Tensor& input(int index) const { return graph.tensors[op.inputs[index]]; }
  [[nodiscard]] bool has_input(int index) const { return index < length(op.inputs); }

  void require(bool holds, int index, const std::string& remedy) const {
    if (holds) return;
    node["inputs"].items()[index].fail(
        fmt::format("{} [{}] does not suit {}", input(index).name,
                    join(graph.labels(input(index).dims)), name_of(op.kind)),
        remedy);
  }

  void require_dims(int index, const Dims& dims) const {
    require(input(index).dims == dims, index, "it must be [" + join(graph.labels(dims)) + "]");
  }

  void require_parameter(int index) const {
    require(input(index).role == TensorRole::Parameter, index, "it must be a parameter");
  }

  /// Only the input at `index`, if any, may hold ids, and it must.
  void require_ids_at(int index) const {
    for (int i = 0; i < length(op.inputs); ++i) {
      require(input(i).holds_ids() == (i == index), i,
              i == index ? "it must be an input of tokens, labels or positions"
                         : "it holds ids; pass them through an embedding first");
    }
  }

  void require_heads(int index) const {
    const Dims& dims = input(index).dims;
    const Dims tokens = dims.slice(0, std::min(2, dims.size()));
    require(
        (dims.size() == 4 || dims.size() == 5) && tokens.contains(kBatchDim) &&
            tokens.contains(kSeqDim),
        index,
        "it must be batch and seq in either order, heads, optionally a group, and the head size");
  }

  /// Adds a factor for each of `dims`, and returns them.
  [[nodiscard]] Dims add_factors(const Dims& dims, FactorKind kind) const {
    const int first = length(rule.factors);
    if (first + dims.size() > kMaxRank) {
      node.fail(fmt::format("spans more than {} dimensions", kMaxRank), "merge some of them");
    }
    for (const int dim : dims) rule.factors.push_back({dim, kind});
    return iota_dims(first, length(rule.factors));
  }

  void read_number(std::string_view key, double& value, double least, double most) const {
    if (const auto stated = node.find(key)) value = stated->number(least, most);
  }

  Operator& op;
  Rule& rule;
  Attributes& attributes;
  const Graph& graph;
  const JsonNode& node;
};

/// Each side of a product is needed only for the gradient of the other.
void keep_product_inputs(const Definition& def) {
  def.rule.keeps_input[0] = def.input(1).has_gradient();
  def.rule.keeps_input[1] = def.input(0).has_gradient();
}

void define_linear(const Definition& def) {
  def.takes(2, 3, "x, a weight and optionally a bias", {"scale", "dropout"});
  def.require_ids_at(-1);
  def.require_parameter(1);
  const Dims& x = def.input(0).dims;
  const Dims& weight = def.input(1).dims;
  int shared = std::min(x.size(), weight.size() - 1);
  while (shared > 0 && last_dims(x, shared) != last_dims(weight, shared)) --shared;
  def.require(shared > 0, 1,
              fmt::format("a weight is [out..., in...] and ends as {} [{}] does", def.input(0).name,
                          join(def.graph.labels(x))));
  const Dims features = weight.slice(0, weight.size() - shared);
  const Dims rows = def.add_factors(x.slice(0, x.size() - shared), FactorKind::Free);
  const Dims in = def.add_factors(last_dims(x, shared), FactorKind::Reduced);
  const Dims out = def.add_factors(features, FactorKind::Free);
  def.rule.inputs = {rows + in, out + in};
  def.rule.output = rows + out;
  if (const auto scale = def.node.find("scale")) def.attributes.scale = scale->number(1e-9, 1e9);
  keep_product_inputs(def);
  if (def.has_input(2)) {
    def.require_parameter(2);
    def.require_dims(2, features);
    def.rule.inputs.push_back(out);
    def.rule.addend = 2;
  }
}

/// The letters of the two inputs and of the output.
std::vector<std::string> read_equation(const JsonNode& equation) {
  std::string text = equation.text();
  std::erase(text, ' ');
  const std::vector<std::string> terms = split(replace_all(text, "->", ","), ',');
  const auto is_sound = [&](const std::string& term) {
    return !term.empty() && term.size() <= kMaxRank && std::ranges::all_of(term, [&](char letter) {
      return std::isalpha(static_cast<unsigned char>(letter)) != 0 &&
             std::ranges::count(term, letter) == 1 && std::ranges::count(text, letter) >= 2;
    });
  };
  if (terms.size() != 3 || !text.ends_with("->" + terms[2]) ||
      !std::ranges::all_of(terms, is_sound)) {
    equation.fail("is not a product of two tensors",
                  R"(write it as "bsh,hf->bsf": each letter in two or three terms, once in each)");
  }
  return terms;
}

void define_matmul(const Definition& def) {
  def.takes(2, 2, "two tensors", {"equation", "dropout"});
  def.require_ids_at(-1);
  const std::vector<std::string> terms = read_equation(def.node["equation"]);
  std::string letters;
  for (const int input : {0, 1}) {
    const Dims& dims = def.input(input).dims;
    def.require(length(terms[input]) == dims.size(), input,
                fmt::format("the equation gives it {} dimensions", terms[input].size()));
    Dims& factors = def.rule.inputs.emplace_back();
    for (int i = 0; i < dims.size(); ++i) {
      const char letter = terms[input][i];
      if (letters.find(letter) == std::string::npos) {
        letters += letter;
        const bool stays = terms[2].find(letter) != std::string::npos;
        std::ignore = def.add_factors({dims[i]}, stays ? FactorKind::Free : FactorKind::Reduced);
      }
      factors.push_back(static_cast<int>(letters.find(letter)));
      def.require(def.rule.factors[factors.back()].dim == dims[i], input,
                  fmt::format("'{}' must stand for the same dimension in both inputs", letter));
    }
  }
  for (const char letter : terms[2])
    def.rule.output.push_back(static_cast<int>(letters.find(letter)));
  const Dims dims = factor_dims(def.rule);
  const int batch = dims.index_of(kBatchDim);
  if (batch >= 0 && (std::ranges::count(dims, kBatchDim) > 1 || !def.rule.output.contains(batch))) {
    def.node["equation"].fail("mixes the samples of a batch, so micro-batches would change it",
                              "give batch one letter, and keep it in the output");
  }
  keep_product_inputs(def);
}

void define_add(const Definition& def) {
  def.takes(2, 2, "two tensors", {"dropout"});
  def.require_ids_at(-1);
  const int larger = def.input(1).dims.size() > def.input(0).dims.size() ? 1 : 0;
  const Dims& dims = def.input(larger).dims;
  const Dims& smaller = def.input(1 - larger).dims;
  // Matches from the right, as broadcasting does where a name stands twice.
  Dims matched = Dims::filled(smaller.size(), 0);
  int at = dims.size();
  for (int i = smaller.size() - 1; i >= 0; --i) {
    --at;
    while (at >= 0 && dims[at] != smaller[i]) --at;
    def.require(at >= 0, 1 - larger,
                "its dimensions must be some of [" + join(def.graph.labels(dims)) + "], in order");
    matched[i] = at;
  }
  def.rule.output = def.add_factors(dims, FactorKind::Free);
  def.rule.inputs = {def.rule.output, matched};
  if (larger == 1) std::swap(def.op.inputs[0], def.op.inputs[1]);
  def.rule.linear_in_all_inputs = def.input(0).has_home() && def.input(1).has_home();
}

void define_attention(const Definition& def) {
  def.takes(3, 3, "queries, keys and values", {"causal", "scale", "dropout"});
  def.require_ids_at(-1);
  def.require_heads(0);
  const Dims& query = def.input(0).dims;
  for (const int input : {1, 2}) def.require_dims(input, query.slice(0, 3) + last_dims(query, 1));
  const Dims all = def.add_factors(query, FactorKind::Free);
  def.rule.factors[query.index_of(kSeqDim)].kind = FactorKind::Unsplittable;
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  const Dims shared = all.slice(0, 3) + last_dims(all, 1);
  def.rule.inputs = {all, shared, shared};
  def.rule.output = all;
  def.rule.keeps_input = {true, true, true};
  def.rule.keeps_output = true;
  if (const auto causal = def.node.find("causal")) def.attributes.causal = causal->boolean();
  if (const auto scale = def.node.find("scale")) def.attributes.scale = scale->number(1e-9, 1e9);
}

void define_embedding(const Definition& def) {
  def.takes(2, 2, "ids and a table", {"padding_id", "dropout"});
  def.require_ids_at(0);
  def.require_parameter(1);
  const Dims& table = def.input(1).dims;
  def.require(table.size() >= 2, 1, "a table is [rows, features...]");
  const Dims ids = def.add_factors(def.input(0).dims, FactorKind::Free);
  const Dims rows = def.add_factors({table[0]}, FactorKind::Reduced);
  const Dims features = def.add_factors(table.slice(1, table.size()), FactorKind::Free);
  def.rule.inputs = {ids, rows + features};
  def.rule.output = ids + features;
  def.rule.keeps_input[0] = true;
  if (const auto padding = def.node.find("padding_id")) {
    def.attributes.padding_id = padding->integer(0, def.graph.dims[table[0]].size - 1);
  }
}

void define_norm(const Definition& def) {
  def.takes(2, 3, "x, a weight and optionally a bias", {"epsilon", "dropout"});
  def.require_ids_at(-1);
  const Dims& x = def.input(0).dims;
  def.rule.output = def.add_factors(x, FactorKind::Free);
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  def.rule.inputs = {def.rule.output};
  for (int input = 1; def.has_input(input); ++input) {
    def.require_parameter(input);
    def.require_dims(input, last_dims(x, 1));
    def.rule.inputs.push_back(last_dims(def.rule.output, 1));
  }
  def.rule.keeps_input[0] = def.rule.keeps_input[1] = true;
  def.read_number("epsilon", def.attributes.epsilon, 0, 1);
}

RotaryScaling read_scaling(const JsonNode& node) {
  node.allow_keys({"factor", "original_length", "low_frequency_factor", "high_frequency_factor"});
  RotaryScaling scaling;
  scaling.factor = node["factor"].number(1e-3, 1e6);
  if (node.has("original_length")) {
    scaling.original_length = node["original_length"].number(1, 1e12);
    scaling.low_frequency_factor = node["low_frequency_factor"].number(1e-3, 1e6);
    scaling.high_frequency_factor =
        node["high_frequency_factor"].number(scaling.low_frequency_factor, 1e6);
  }
  return scaling;
}

void define_rotary(const Definition& def) {
  def.takes(2, 2, "x and positions", {"theta", "scaling"});
  def.require_ids_at(1);
  def.require_heads(0);
  def.require_dims(1, {kSeqDim});
  const Dims& x = def.input(0).dims;
  def.require(def.graph.dims[x.back()].size % 2 == 0, 0, "its last dimension must be even");
  def.rule.output = def.add_factors(x, FactorKind::Free);
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  def.rule.inputs = {def.rule.output, {x.index_of(kSeqDim)}};
  def.rule.keeps_input[1] = true;
  def.read_number("theta", def.attributes.theta, 1, 1e15);
  if (const auto scaling = def.node.find("scaling"))
    def.attributes.scaling = read_scaling(*scaling);
}

void define_activation(const Definition& def) {
  def.takes(1, 2, "x and optionally a tensor that f(x) multiplies", {"function", "dropout"});
  def.require_ids_at(-1);
  if (def.has_input(1)) def.require_dims(1, def.input(0).dims);
  def.rule.output = def.add_factors(def.input(0).dims, FactorKind::Free);
  def.rule.inputs.assign(def.op.inputs.size(), def.rule.output);
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  def.attributes.function = def.node["function"].choice<Nonlinearity>();
}

void define_experts(const Definition& def) {
  def.takes(4, 5, "x, the router's logits, optionally a gate, and the matrices up and down",
            {"function", "top_k", "normalised", "dropout"});
  def.require_ids_at(-1);
  const Dims& x = def.input(0).dims;
  const Dims rows = x.slice(0, x.size() - 1);
  def.require(rows.contains(kBatchDim), 0, "it must be [..., batch, ..., features]");
  const int experts = def.input(1).dims.back();
  def.require_dims(1, rows + Dims{experts});
  const Dims& first = def.input(kFirstExpertMatrix).dims;
  def.require(first.size() == 3, kFirstExpertMatrix, "it must be [experts, inner, features]");

  const Dims tokens = def.add_factors(rows, FactorKind::Free);
  const Dims up = def.add_factors({experts, first[1], x.back()}, FactorKind::Unsplittable);
  def.rule.output = tokens + Dims{up[2]};
  def.rule.inputs = {def.rule.output, tokens + Dims{up[0]}};
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  def.rule.keeps_input[0] = false;
  def.rule.must_split = true;
  for (int input = kFirstExpertMatrix; def.has_input(input); ++input) {
    const bool is_down = !def.has_input(input + 1);
    def.require_parameter(input);
    def.require_dims(
        input, is_down ? Dims{experts, x.back(), first[1]} : Dims{experts, first[1], x.back()});
    def.rule.inputs.push_back(is_down ? Dims{up[0], up[2], up[1]} : up);
    if (!is_down && def.input(input).has_gradient()) def.rule.keeps_input[0] = true;
  }
  def.attributes.function = def.node["function"].choice<Nonlinearity>();
  def.attributes.top_k =
      static_cast<int>(def.node["top_k"].integer(1, def.graph.dims[experts].size));
  if (const auto normalised = def.node.find("normalised"))
    def.attributes.normalised = normalised->boolean();
}

void define_cross_entropy(const Definition& def) {
  def.takes(2, 2, "logits and labels", {});
  def.require_ids_at(1);
  const Dims& logits = def.input(0).dims;
  def.require(logits.back() != kBatchDim && logits.back() != kSeqDim, 0,
              "its last dimension must be the classes");
  def.require(def.input(1).input_kind != InputKind::Positions, 1, "positions are not labels");
  def.require_dims(1, logits.slice(0, logits.size() - 1));
  const Dims rows = def.add_factors(def.input(1).dims, FactorKind::Reduced);
  def.rule.inputs = {rows + def.add_factors({logits.back()}, FactorKind::Exchange), rows};
  def.rule.keeps_input = {true, true};
}

void define_mean_square(const Definition& def) {
  def.takes(1, 1, "one tensor", {});
  def.require_ids_at(-1);
  def.rule.inputs = {def.add_factors(def.input(0).dims, FactorKind::Reduced)};
  def.rule.keeps_input = {true};
}

}  // namespace

void define_operator(Operator& op, const Graph& graph, const JsonNode& node) {
  const Definition def(op, graph, node);
  switch (op.kind) {
    case OpKind::Linear: define_linear(def); break;
    case OpKind::Matmul: define_matmul(def); break;
    case OpKind::Add: define_add(def); break;
    case OpKind::Attention: define_attention(def); break;
    case OpKind::Embedding: define_embedding(def); break;
    case OpKind::LayerNorm:
    case OpKind::RmsNorm: define_norm(def); break;
    case OpKind::Rotary: define_rotary(def); break;
    case OpKind::Activation: define_activation(def); break;
    case OpKind::Experts: define_experts(def); break;
    case OpKind::CrossEntropy: define_cross_entropy(def); break;
    case OpKind::MeanSquare: define_mean_square(def); break;
  }
  def.read_number("dropout", op.attributes.dropout, 0, 0.999);
  if (op.is_loss()) {
    def.require(def.input(0).role != TensorRole::Input && def.input(0).dims.contains(kBatchDim), 0,
                "a loss reads what the model computed for each sample of the batch");
  }
}

}  // namespace tp_plan
