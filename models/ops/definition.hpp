#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "io/json.hpp"
#include "models/ops/operator_type.hpp"

namespace tp_plan {

inline Dims iota_dims(int first, int last) {
  Dims list;
  for (int i = first; i < last; ++i) list.push_back(i);
  return list;
}

inline Dims last_dims(const Dims& dims, int count) {
  return dims.slice(std::max(0, dims.size() - count), dims.size());
}

/// Pools and blocks are this small in a shrunk graph, so that a short sequence has several.
constexpr Selection kShrunkSelection{.ratio = 4, .block = 3};

inline void shrink_selection(Selection& selection) {
  selection = {std::min(selection.ratio, kShrunkSelection.ratio),
               std::min(selection.block, kShrunkSelection.block)};
}

/// An operator being defined, with the checks that all rules share.
class Definition {
 public:
  Definition(Operator& op, const Graph& graph, const JsonNode& node)
      : op(op), rule(op.rule), graph(graph), node(node) {}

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

  /// Requires that the input at `index` holds ids and that no other input does. Pass -1 if none
  /// may.
  void require_ids_at(int index) const {
    for (int i = 0; i < length(op.inputs); ++i) {
      require(input(i).holds_ids() == (i == index), i,
              i == index ? "it must be an input of tokens, labels or positions"
                         : "it holds ids; pass them through an embedding first");
    }
  }

  void require_heads(int index, bool optional = false, bool any_length = false) const {
    const Dims& dims = input(index).dims;
    const Dims tokens = dims.slice(0, std::min(2, dims.size()));
    require(
        dims.size() >= (optional ? 3 : 4) && dims.size() <= 5 && tokens.contains(kBatchDim) &&
            (any_length || tokens.contains(kSeqDim)) && std::ranges::count(dims, kBatchDim) == 1,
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

  [[nodiscard]] std::int64_t size_of(int dim) const { return graph.dims[dim].size; }
  /// The dimensions of an input after seq and batch.
  [[nodiscard]] Dims features_of(int index) const {
    return last_dims(input(index).dims, std::max(0, input(index).dims.size() - 2));
  }

  /// Requires that an input starts with seq and batch and has from `least` to `most` dimensions,
  /// and adds the factors of those two.
  [[nodiscard]] Dims add_tokens(int index, int least, int most, const std::string& features,
                                FactorKind of_seq = FactorKind::Unsplittable) const {
    const Dims& dims = input(index).dims;
    require(dims.size() >= least && dims.size() <= most && dims[0] == kSeqDim &&
                dims[1] == kBatchDim && !features_of(index).contains(kSeqDim) &&
                !features_of(index).contains(kBatchDim),
            index, "it must be seq, batch, " + features);
    const Dims seq = add_factors({kSeqDim}, of_seq);
    return seq + add_factors({kBatchDim}, FactorKind::Free);
  }

  /// Gives each input that there is its factors, and requires their dimensions of it.
  void require_inputs(std::vector<Dims> factors) const {
    factors.resize(op.inputs.size());
    rule.inputs = std::move(factors);
    for (int index = 0; has_input(index); ++index) {
      Dims dims;
      for (const int factor : rule.inputs[index]) dims.push_back(rule.factors[factor].dim);
      require_dims(index, dims);
    }
  }

  /// The graph's dimensions that a list names.
  [[nodiscard]] Dims read_dims(std::string_view key) const {
    std::vector<std::string> known;
    known.reserve(graph.dims.size());
    for (const Dimension& dim : graph.dims) known.push_back(dim.name);
    return read_list(key, known);
  }

  /// The places among `dims` of the ones that a list names. Samples must not mix, so batch is none.
  [[nodiscard]] Dims read_places(std::string_view key, const Dims& dims) const {
    const Dims places = read_list(key, graph.labels(dims));
    for (const int place : places) {
      if (dims[place] == kBatchDim || std::ranges::count(places, place) > 1)
        node[key].fail("names batch, or one dimension twice", "name other dimensions, each once");
    }
    return places;
  }

  /// The same for one or more neighbours in their order.
  [[nodiscard]] Dims read_run(std::string_view key, const Dims& dims) const {
    const Dims places = read_places(key, dims);
    if (places.empty() || places != iota_dims(places[0], places[0] + places.size()))
      node[key].fail("is no run of dimensions",
                     "name neighbours among [" + join(graph.labels(dims)) + "], in order");
    return places;
  }

  void read_weight() const {
    LossAttributes loss;
    read_number("weight", loss.weight, 1e-9, 1e3);
    op.attributes = loss;
  }

  void keep_all_inputs() const { rule.keeps_input.assign(op.inputs.size(), true); }

  template <class Number>
  void read_number(std::string_view key, Number& value, double least, double most) const {
    const auto stated = node.find(key);
    if (!stated) return;
    if constexpr (std::is_integral_v<Number>) {
      value = static_cast<Number>(
          stated->integer(static_cast<std::int64_t>(least), static_cast<std::int64_t>(most)));
    } else {
      value = static_cast<Number>(stated->number(least, most));
    }
  }

  void read_flag(std::string_view key, bool& value) const {
    if (const auto stated = node.find(key)) value = stated->boolean();
  }

  [[nodiscard]] std::optional<double> read_scale() const {
    const auto scale = node.find("scale");
    return scale ? std::optional(scale->number(1e-9, 1e9)) : std::nullopt;
  }

  [[nodiscard]] Selection read_selection() const {
    Selection selection;
    read_number("ratio", selection.ratio, 1, kMaxDimensionSize);
    read_number("block", selection.block, 1, kMaxDimensionSize);
    return selection;
  }

  [[nodiscard]] ActivationOptions read_activation() const {
    ActivationOptions activation{node["function"].choice<Nonlinearity>()};
    if (activation.function >= Nonlinearity::SoftCap) {
      activation.limit = static_cast<float>(node["limit"].number(1e-6, 1e9));
    } else if (const auto limit = node.find("limit")) {
      limit->fail("has no meaning for this function", "remove it");
    }
    if (activation.function == Nonlinearity::Situ) {
      activation.up_limit = static_cast<float>(node["up_limit"].number(1e-6, 1e9));
    } else if (const auto limit = node.find("up_limit")) {
      limit->fail("has no meaning for this function", "remove it");
    }
    return activation;
  }

  /// Gives each dimension of the first input a free factor, and the output those dimensions.
  void map_first_input() const {
    rule.output = add_factors(input(0).dims, FactorKind::Free);
    rule.inputs = {rule.output};
  }

  Operator& op;
  Rule& rule;
  const Graph& graph;
  const JsonNode& node;

 private:
  [[nodiscard]] Dims read_list(std::string_view key, const std::vector<std::string>& known) const {
    const std::vector<JsonNode> items = node[key].items();
    if (items.size() > kMaxRank)
      node[key].fail("is too long", fmt::format("give at most {}", kMaxRank));
    Dims list;
    for (const JsonNode& item : items) list.push_back(item.one_of(known));
    return list;
  }
};

/// The product of the sizes of the operator's factors.
inline double factor_points(const Graph& graph, const Operator& op) {
  double points = 1;
  for (const Factor& factor : op.rule.factors)
    points *= static_cast<double>(graph.dims[factor.dim].size);
  return points;
}

/// 1 if the backward pass computes the tensor's gradient, and else 0.
inline int gradient_passes(const Graph& graph, int tensor) {
  return graph.tensors[tensor].has_gradient() ? 1 : 0;
}

}  // namespace tp_plan
