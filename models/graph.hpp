#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "io/json.hpp"
#include "models/ops/operator_list.hpp"
#include "models/rule.hpp"
#include "program/kernel.hpp"
#include "program/model_io.hpp"

namespace tp_plan {

constexpr std::int64_t kMaxDimensionSize = std::int64_t{1} << 30U;
constexpr int kMaxLayers = 10'000;
constexpr std::int64_t kMaxTowerParameters = 1'000'000'000'000'000;

struct Dimension {
  std::string name;
  std::int64_t size = 1;
};

/// Every graph has these two dimensions. The workload gives their sizes.
constexpr int kBatchDim = 0;
constexpr int kSeqDim = 1;

enum class TensorRole : std::uint8_t {
  Input,
  Parameter,
  Carried,  // what the previous layer put out
  Activation,
};

struct Use {
  int op = 0;
  int input = 0;
};

/// How a checkpoint quantises a matrix. It applies only where the matrix is not trained.
struct Quantisation {
  std::string method;
  double bits = 8;  // of an element, with its share of scales and zero points
  // The outputs and the inputs that share a scale.
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  std::optional<DType> format{};  // of the elements, if they are floats
  /// The type that its GEMMs compute in on a GPU that has it. Otherwise, and without one, the
  /// weights are widened as they are read.
  std::optional<DType> products{};

  friend bool operator==(const Quantisation&, const Quantisation&) = default;
};

struct Tensor {
  std::string name;
  TensorRole role{};
  Dims dims{};
  int block = -1;  // -1: an input, or a parameter that all layers share
  std::vector<Use> uses{};

  InputKind input_kind = InputKind::Features;
  int ahead = 0;  // of tokens or their successors: each is taken from so many positions later
  Initial initial = Initial::Normal;
  double deviation = 0.02;
  std::optional<CheckpointView> checkpoint{};
  /// A parameter that is not trained, or an activation that depends on no trained one.
  bool frozen = false;
  bool is_adapter = false;   // a parameter that a checkpoint may lack
  bool of_experts = false;   // a parameter that lies on the mesh of experts
  bool is_constant = false;  // a frozen parameter that is left out of the parameter count
  std::optional<Quantisation> quantised{};
  bool is_shared = false;  // an activation that later layers read too, besides their own input
  /// Set if it holds an indexer's choices. Those are fp32 numbers, so they travel as any others do.
  std::optional<Selection> selects{};

  [[nodiscard]] bool holds_ids() const {
    return role == TensorRole::Input && input_kind != InputKind::Features;
  }
  /// Inputs have no sharding of their own, as each reader is fed the shard that it wants. The loss
  /// has none because it is a scalar.
  [[nodiscard]] bool has_sharding() const { return role != TensorRole::Input && !dims.empty(); }
  [[nodiscard]] bool has_gradient() const { return role != TensorRole::Input && !frozen; }
};

struct Operator {
  OpKind kind{};
  int block = 0;
  std::vector<int> inputs{};
  int output = 0;  // the output tensor, whose name is also the operator's
  Attributes attributes{};
  double dropout = 0;  // of its output, or of attention's probabilities
  Rule rule{};
  /// Whether a traced module computes it step by step, rather than with one kernel of PyTorch.
  std::optional<bool> is_written_out{};

  /// Its attributes, whose type the caller knows from its kind.
  template <class Own>
  [[nodiscard]] const Own& as() const {
    return std::get<Own>(attributes);
  }
  template <class Own>
  [[nodiscard]] Own& as() {
    return std::get<Own>(attributes);
  }

  [[nodiscard]] bool is_loss() const { return info_of(kind).family == OpFamily::Loss; }
  [[nodiscard]] bool attends() const { return info_of(kind).family == OpFamily::Attention; }
  [[nodiscard]] bool recurs() const { return info_of(kind).family == OpFamily::Recurrence; }
  [[nodiscard]] bool reads_other_tokens() const { return info_of(kind).family < OpFamily::Norm; }
  /// Whether its output is [tokens, heads, (group,) features], and each head works alone.
  [[nodiscard]] bool has_heads() const { return attends() || recurs(); }
  [[nodiscard]] bool is_sparse() const { return attends() && as<AttentionAttributes>().selection; }
  [[nodiscard]] bool is_norm() const { return info_of(kind).family == OpFamily::Norm; }
};

/// A kind of layer. It is solved and priced once, however many layers are of its kind.
struct Block {
  std::string name;
  std::vector<int> ops{};  // producers before consumers
  int input = -1;
  int output = -1;       // the output of its last operator that is not a `share`
  std::string module{};  // the path of each layer in a traced module; "{layer}" is its number
};

struct LayerRun {
  int block = 0;
  int count = 1;
  int first_layer = 0;  // as checkpoints number it
};

struct Graph {
  std::string name;
  std::vector<Dimension> dims;
  std::vector<Tensor> tensors;
  std::vector<Operator> ops;
  std::vector<Block> blocks;
  std::vector<LayerRun> layers;
  std::int64_t trained_seq_len = 0;  // 0: not stated
  std::int64_t usual_seq_len = 0;    // likewise
  std::string module;                // the class of the PyTorch module that it was traced from
  /// Weights outside the graph, such as a vision encoder's, that only take memory.
  std::int64_t tower_parameters = 0;
  std::string checkpoint_prefix;  // a prefix that some checkpoints omit from their tensors' names
  std::vector<std::string> assumptions;
  std::vector<std::string> notes;  // notes on what a config holds that the graph does not model
  std::shared_ptr<const Json> document;  // the graph file that this was read from

  [[nodiscard]] Shape shape_of(const Dims& list) const {
    Shape shape;
    for (const int dim : list) shape.push_back(dims[dim].size);
    return shape;
  }
  /// Names that tell the dimensions apart, also where one stands twice: hidden, hidden.2.
  [[nodiscard]] std::vector<std::string> labels(const Dims& list) const;
  [[nodiscard]] std::vector<std::string> factor_labels(const Operator& op) const;
  /// Such as "decoder.q".
  [[nodiscard]] std::string full_name(int tensor) const;
  /// Whether a pattern, which may omit the block and hold `*`, names the tensor.
  [[nodiscard]] bool is_called(int tensor, const std::string& pattern) const;
  /// How many layers are of this block's kind; 1 for what belongs to no block.
  [[nodiscard]] int layer_count(int block) const;
  /// The view that the graph file states, or else the whole tensor under its own name.
  [[nodiscard]] CheckpointView checkpoint_view(int parameter) const;
  /// The blocks, in the order in which the layers first use them.
  [[nodiscard]] std::vector<int> blocks_in_order() const;
  /// Leaves one layer of each kind, in that order.
  void keep_one_of_each_block();
  [[nodiscard]] Shape input_shape(const Operator& op, int input) const {
    return shape_of(tensors[op.inputs[input]].dims);
  }
  [[nodiscard]] bool uses_dim(int dim) const;
  /// Whether the backward pass of any consumer needs this tensor.
  [[nodiscard]] bool is_kept(int tensor) const;
  /// Whether a later layer reads it, and so adds to its gradient before its own layer does.
  [[nodiscard]] bool leaves_layer(int tensor) const {
    const Tensor& own = tensors[tensor];
    return own.is_shared || (own.block >= 0 && blocks[own.block].output == tensor);
  }
  /// Whether the backward pass could keep this tensor in its producer's sharding, and gather it
  /// again when it is needed.
  [[nodiscard]] bool can_regather(int tensor) const {
    return tensors[tensor].role == TensorRole::Activation && !leaves_layer(tensor) &&
           is_kept(tensor);
  }
  [[nodiscard]] bool has_experts() const;
  /// The dimension of a parameter of experts that expert-tp splits: the inner features, or for the
  /// last bias, which lacks them, the outer ones.
  [[nodiscard]] int expert_inner_dim(int parameter) const;
  /// Whether the operator makes the logits by which experts are chosen.
  [[nodiscard]] bool is_router(const Operator& op) const;
  /// Whether it is attention to keys and values that are shared. All that read those have one
  /// cache.
  [[nodiscard]] bool shares_cache(const Operator& op) const {
    return op.kind == OpKind::Attention && tensors[op.inputs[1]].is_shared &&
           tensors[op.inputs[2]].is_shared;
  }
  /// Whether the backward pass always makes the operator's output again. Windows are many times
  /// the size of what they are read from.
  [[nodiscard]] bool is_remade(const Operator& op) const {
    return op.kind == OpKind::Unfold && !leaves_layer(op.output);
  }
  /// The dimension along which an attention's keys lie.
  [[nodiscard]] int key_dim(const Operator& op) const {
    if (op.kind != OpKind::Attention) return kSeqDim;
    const Dims& dims = tensors[op.inputs[1]].dims;
    return dims[1 - dims.index_of(kBatchDim)];
  }
  /// Whether the backward pass gets a gradient for the tensor from this use of it.
  [[nodiscard]] bool returns_gradient(Use use) const {
    const Operator& op = ops[use.op];
    return tensors[op.output].has_gradient() && tensors[op.inputs[use.input]].has_gradient();
  }
  /// The main loss. Any auxiliary losses come before it in its block, and are added to it.
  [[nodiscard]] const Operator& loss() const { return ops[blocks[layers.back().block].ops.back()]; }
  /// The bound below which an input's ids must lie, for all that read them.
  [[nodiscard]] std::int64_t id_range(int tensor) const;
};

/// Where the optional inputs of an `experts` operator are; -1 for what it lacks.
struct ExpertInputs {
  ExpertInputs(const Graph& graph, const Operator& op);

  int down = kFirstExpertMatrix - 1;  // the last matrix
  int first_bias = -1;  // the first of the biases, of which there is one for each matrix
  int choice_bias = -1;
  int scales = -1;
  // An adapter's A, which is followed by a B for each matrix that it adapts.
  int up_adapter = -1;
  int down_adapter = -1;
  int end_of_base = 0;  // the inputs from here on are adapters

  /// The A and the B of one of the matrices; -1 if it has no adapter.
  [[nodiscard]] int a_of(int matrix) const { return matrix == down ? down_adapter : up_adapter; }
  [[nodiscard]] int b_of(int matrix) const {
    if (a_of(matrix) < 0) return -1;
    return a_of(matrix) + 1 + (matrix == down ? 0 : matrix - kFirstExpertMatrix);
  }
};

Dims factor_dims(const Rule& rule);

/// The placements that a tensor may have on one mesh axis.
std::vector<Placement> legal_tensor_placements(const Tensor& tensor);

/// For each tensor, the first tensor of the set that must share its sharding because one layer's
/// output is the next layer's input. A tensor in no such set maps to itself.
std::vector<int> boundary_representatives(const Graph& graph);

/// The number of parameters. Tied weights count once, and a traced module's unused ones count too.
std::int64_t parameter_count(const Graph& graph);
/// The number of parameters that are not frozen.
std::int64_t trained_parameter_count(const Graph& graph);
/// The number of parameters that one token uses, which excludes the experts that it is not routed
/// to.
std::int64_t active_parameter_count(const Graph& graph);

/// The FLOPs of GEMMs, attention and custom operators, forward and backward, at the graph's present
/// sizes.
double training_flops(const Graph& graph, const Operator& op);
double training_flops(const Graph& graph);

}  // namespace tp_plan
