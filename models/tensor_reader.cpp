#include "models/tensor_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "models/graph_reader.hpp"

namespace tp_plan {
namespace {

constexpr double kMaxElements = 1e15;
// So that their bytes, with optimizer state, fit in 64 bits.
constexpr double kMaxParameters = 1e17;
constexpr std::size_t kMaxDimensions = 1000;
constexpr std::int64_t kMaxStoredTensors = 1'000'000;
constexpr std::size_t kMaxNameBytes = 256;

Dims read_dims(const JsonNode& node, const Graph& graph) {
  std::vector<std::string> known;
  known.reserve(graph.dims.size());
  for (const Dimension& dim : graph.dims) known.push_back(dim.name);
  const auto items = node.items();
  if (items.empty() || items.size() > kMaxRank) {
    node.fail(fmt::format("has {} dimensions", items.size()),
              fmt::format("give from 1 to {}", kMaxRank));
  }
  Dims dims;
  for (const JsonNode& item : items) dims.push_back(item.one_of(known));
  check_size(graph, dims, 1, node);
  return dims;
}

Quantisation read_quantisation(const JsonNode& node) {
  node.allow_keys(
      {"method", "bits", "block_rows", "block_columns", "format", "products", "fp8_products"});
  Quantisation quantisation{node["method"].text(), node["bits"].number(1, 32)};
  if (const auto rows = node.find("block_rows"))
    quantisation.block_rows = rows->integer(1, kMaxDimensionSize);
  if (const auto columns = node.find("block_columns"))
    quantisation.block_columns = columns->integer(1, kMaxDimensionSize);
  if (const auto fp8 = node.find("fp8_products"); fp8 && fp8->boolean())
    quantisation.format = quantisation.products = DType::Fp8;
  const std::vector<std::string> names = quantised_dtype_names();
  if (const auto format = node.find("format"))
    quantisation.format = enum_from<DType>(names[format->one_of(names)]);
  if (const auto products = node.find("products"))
    quantisation.products = enum_from<DType>(names[products->one_of(names)]);
  return quantisation;
}

Shape read_shape(const JsonNode& node, std::int64_t least) {
  const auto items = node.items();
  if (items.size() > kMaxRank) node.fail("is too long", fmt::format("give at most {}", kMaxRank));
  Shape shape;
  for (const JsonNode& item : items) {
    shape.push_back(item.integer(least, static_cast<std::int64_t>(kMaxElements)));
  }
  return shape;
}

void check_name_length(const std::string& name, const JsonNode& node) {
  if (name.size() > kMaxNameBytes)
    node.fail("has too long a name", fmt::format("use at most {} bytes", kMaxNameBytes));
}

void check_parameter_totals(const Graph& graph, const std::vector<JsonNode>& nodes) {
  std::int64_t count = 0;
  double elements = 0;
  for (int index = 0; index < std::ssize(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter) continue;
    const int layers = graph.layer_count(tensor.block);
    count += layers;
    elements += static_cast<double>(element_count(graph.shape_of(tensor.dims))) * layers;
    if (elements > kMaxParameters) {
      nodes[index].fail(fmt::format("makes {:.3g} elements in all", elements),
                        fmt::format("check the sizes; the limit is {:g}", kMaxParameters));
    }
    if (count > kMaxStoredTensors) {
      nodes[index].fail("makes too many parameters, counted in every layer",
                        fmt::format("the limit is {}", kMaxStoredTensors));
    }
  }
}

void check_within(const CheckpointView& view, const Shape& shape, int layer, const JsonNode& node) {
  double stored = 1;
  for (const std::int64_t extent : view.stored_shape) stored *= static_cast<double>(extent);
  auto last = static_cast<double>(view.offset_at(layer));
  for (int dim = 0; dim < shape.size(); ++dim) {
    last += static_cast<double>(shape[dim] - 1) * static_cast<double>(view.strides[dim]);
  }
  if (last >= stored || stored > kMaxElements) {
    node.fail("reaches past the end of the stored tensor", "check shape, offset and strides");
  }
}

CheckpointView read_view(const JsonNode& node, const Shape& shape) {
  if (node.value().is_object())
    node.allow_keys({"name", "shape", "offset", "strides", "layer_stride", "digits"});
  CheckpointView view{(node.is_text() ? node : node["name"]).text(), shape, 0,
                      dense_strides(shape)};
  check_name_length(view.name, node);
  if (node.is_text() && view.is_per_expert()) view.stored_shape = shape.slice(1, shape.size());
  if (!node.is_text()) {
    view.stored_shape = read_shape(node["shape"], 1);
    if (const auto strides = node.find("strides")) view.strides = read_shape(*strides, 1);
  }
  if (node.value().is_object() && node.has("digits") && node["digits"].boolean()) {
    if (shape != view.stored_shape + Shape{2} || node.has("strides"))
      node["digits"].fail("does not suit the parameter",
                          "it must be the stored tensor's dimensions, and one of size 2");
    view.strides = dense_strides(view.stored_shape) + Shape{0};
    view.in_digits = true;
  }
  if (view.strides.size() != shape.size()) {
    node["strides"].fail("has the wrong length",
                         "give one stride for each of the parameter's dims");
  }
  if (view.is_per_expert()) {
    if (shape.size() < 2)
      node.fail("has {expert} in the name of a vector", "give it [experts, ...] as dims");
    view.strides[0] = 0;
  }
  if (node.is_text()) return view;
  if (const auto offset = node.find("offset")) {
    view.offset = offset->integer(0, static_cast<std::int64_t>(kMaxElements));
  }
  if (const auto stride = node.find("layer_stride"))
    view.layer_stride = stride->integer(1, static_cast<std::int64_t>(kMaxElements / kMaxLayers));
  check_within(view, shape, 0, node);
  return view;
}

}  // namespace

void check_name(const std::string& name, const JsonNode& node) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.' ||
           letter >= 0x80;
  };
  check_name_length(name, node);
  if (name.empty() || !std::ranges::all_of(name, is_plain)) {
    node.fail(fmt::format("'{}' cannot be a name", name), "use letters, digits, '_', '-' and '.'");
  }
}

void check_size(const Graph& graph, const Dims& dims, int copies, const JsonNode& node) {
  double elements = copies;
  for (const int dim : dims) elements *= static_cast<double>(graph.dims[dim].size);
  if (elements > kMaxElements) {
    node.fail(fmt::format("makes {:.3g} elements", elements),
              fmt::format("check the sizes; the limit is {:g}", kMaxElements));
  }
}

void check_checkpoint_views(const Graph& graph, const std::vector<JsonNode>& nodes) {
  struct Claims {
    Shape shape;
    std::int64_t elements = 0;
    std::set<std::int64_t> offsets{};
  };
  check_parameter_totals(graph, nodes);
  std::map<std::string, Claims> stored;
  for (int index = 0; index < std::ssize(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter) continue;
    const CheckpointView view = graph.checkpoint_view(index);
    const auto claim = [&](int layer) {
      Claims& claims = stored.try_emplace(view.name_at(layer), view.stored_shape).first->second;
      const Shape shape = graph.shape_of(tensor.dims);
      claims.elements +=
          element_count(shape) / (view.is_per_expert() ? shape[0] : 1) / (view.in_digits ? 2 : 1);
      if (view.layer_stride > 0) check_within(view, shape, layer, nodes[index]);
      if (claims.shape != view.stored_shape || claims.elements > element_count(claims.shape) ||
          !claims.offsets.insert(view.offset_at(layer)).second) {
        nodes[index].fail(fmt::format("checkpoint: '{}' is claimed twice", view.name_at(layer)),
                          "give each layer its own name, with {layer} and first_layer; to tie "
                          "weights, use one top-level parameter");
      }
    };
    if (tensor.block < 0) claim(0);
    for (const LayerRun& run : graph.layers) {
      for (int i = 0; run.block == tensor.block && i < run.count; ++i) claim(run.first_layer + i);
    }
  }
}

void read_dimensions(const JsonNode& document, Graph& graph) {
  graph.dims = {{"batch"}, {"seq"}};
  if (document["dims"].value().size() > kMaxDimensions)
    document["dims"].fail("has too many entries", fmt::format("give at most {}", kMaxDimensions));
  for (const auto& [name, size] : document["dims"].members()) {
    check_name(name, size);
    if (name == "batch" || name == "seq") {
      size.fail("is set by the workload", "remove it, and use --global-batch and --seq-len");
    }
    if (enum_from<PlacementKind>(name) || name.find('.') != std::string::npos) {
      size.fail("cannot name a dimension",
                "avoid '.' and these: " + join(names_of<PlacementKind>()));
    }
    graph.dims.push_back({name, size.integer(1, kMaxDimensionSize)});
  }
}

void read_input(const std::string& name, const JsonNode& node, Graph& graph) {
  node.allow_keys({"kind", "dims", "ahead"});
  Tensor input{name, TensorRole::Input, read_dims(node["dims"], graph)};
  if (const auto kind = node.find("kind")) input.input_kind = kind->choice<InputKind>();
  const Dims& dims = input.dims;
  if (const auto ahead = node.find("ahead")) {
    if (input.input_kind != InputKind::Tokens && input.input_kind != InputKind::NextTokens)
      ahead->fail("has a meaning only for tokens and next_tokens", "remove it");
    input.ahead = ahead->count(0, kMaxLayers);
  }
  if (input.input_kind == InputKind::Positions) {
    if (dims != Dims{kSeqDim}) node["dims"].fail("does not suit positions", R"(give ["seq"])");
  } else if (input.input_kind == InputKind::Tokens || input.input_kind == InputKind::NextTokens) {
    if (dims != Dims{kSeqDim, kBatchDim} && dims != Dims{kBatchDim, kSeqDim}) {
      node["dims"].fail("does not suit tokens", R"(give "batch" and "seq", in either order)");
    }
  } else if (std::ranges::count(dims, kBatchDim) > 1) {
    node["dims"].fail("must hold \"batch\" once at most",
                      "samples cannot be set against each other");
  }
  graph.tensors.push_back(std::move(input));
}

bool states_frozen(const JsonNode& parameter) {
  const auto states = [&](const char* key) {
    return parameter.has(key) && parameter[key].boolean();
  };
  return states("frozen") || states("constant");
}

void read_parameter(const std::string& name, const JsonNode& node, int block, Graph& graph) {
  node.allow_keys(
      {"dims", "init", "std", "checkpoint", "frozen", "adapter", "constant", "quantised"});
  Tensor parameter{name, TensorRole::Parameter, read_dims(node["dims"], graph), block};
  if (parameter.dims.contains(kBatchDim) || parameter.dims.contains(kSeqDim)) {
    node["dims"].fail("holds batch or seq, which vary with the workload",
                      "for a table of positions, declare a dimension of its own");
  }
  check_size(graph, parameter.dims, graph.layer_count(block), node["dims"]);
  parameter.frozen = states_frozen(node);
  if (const auto constant = node.find("constant")) parameter.is_constant = constant->boolean();
  if (const auto quantised = node.find("quantised"))
    parameter.quantised = read_quantisation(*quantised);
  if (const auto adapter = node.find("adapter")) parameter.is_adapter = adapter->boolean();
  if (const auto initial = node.find("init")) parameter.initial = initial->choice<Initial>();
  if (const auto deviation = node.find("std")) parameter.deviation = deviation->number(0, 1e3);
  if (const auto view = node.find("checkpoint")) {
    parameter.checkpoint = read_view(*view, graph.shape_of(parameter.dims));
  }
  graph.tensors.push_back(std::move(parameter));
}

}  // namespace tp_plan
