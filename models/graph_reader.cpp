#include "models/graph_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/strong_components.hpp>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "core/arithmetic.hpp"
#include "io/plain_text.hpp"
#include "models/ops/operator_type.hpp"
#include "models/tensor_reader.hpp"

namespace tp_plan {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::size_t kMaxOperators = 2000;
constexpr std::size_t kMaxBlocks = 1000;
constexpr std::size_t kMaxTensors = 20'000;
constexpr std::int64_t kMaxUsualSeqLen = std::int64_t{1} << 24U;
constexpr std::string_view kCarriedName = "input";

/// The tensors that a block can name.
using Scope = std::map<std::string, int>;

/// Puts producers before consumers, and otherwise keeps the order of the file.
std::vector<JsonNode> in_dependency_order(const JsonNode& list) {
  const std::vector<JsonNode> nodes = list.items();
  if (nodes.empty() || nodes.size() > kMaxOperators) {
    list.fail(fmt::format("has {} operators", nodes.size()),
              fmt::format("give from 1 to {}; a repeated layer is a block", kMaxOperators));
  }
  for (const JsonNode& node : nodes) node.refuse_slips({"name", "op", "inputs"});
  std::map<std::string, std::size_t> producers;
  for (std::size_t op = 0; op < nodes.size(); ++op) producers.emplace(nodes[op]["name"].text(), op);
  boost::adjacency_list<> needs(nodes.size());
  for (std::size_t op = 0; op < nodes.size(); ++op) {
    for (const JsonNode& input : nodes[op]["inputs"].items()) {
      const auto producer = producers.find(input.text());
      if (producer != producers.end()) boost::add_edge(op, producer->second, needs);
    }
  }
  // Tarjan's algorithm numbers an operator's producers before the operator, and exposes cycles.
  std::vector<int> place(nodes.size());
  boost::strong_components(needs, place.data());
  std::vector<JsonNode> sorted = nodes;
  for (std::size_t op = 0; op < nodes.size(); ++op) {
    if (std::ranges::count(place, place[op]) > 1) {
      nodes[op]["inputs"].fail("leads back to this operator's own output", "break the cycle");
    }
    sorted[place[op]] = nodes[op];
  }
  return sorted;
}

class GraphReader {
 public:
  explicit GraphReader(const JsonNode& document) : document_(document) {}

  Graph read() && {
    read_header();
    read_dimensions(document_, graph_);
    for (const auto& [name, node] : document_["inputs"].members()) {
      read_input(name, node, graph_);
      declare(node, shared_);
    }
    for (const auto& [name, node] : document_.members_of("parameters")) {
      read_parameter(name, node, -1, graph_);
      declare(node, shared_);
    }
    list_blocks();
    list_layers();
    for (int run = 0; run < length(graph_.layers); ++run) read_run(run);
    for (int index = 0; index < length(graph_.tensors); ++index) {
      if (graph_.tensors[index].role == TensorRole::Parameter) freeze_if_unlearned(index);
    }
    check_all_used();
    check_losses();
    check_checkpoint_views(graph_, declarations_);
    return std::move(graph_);
  }

 private:
  void read_header() {
    document_.check_format("graph", kFormatVersion);
    document_.allow_keys({"format", "format_version", "name", "dims", "inputs", "parameters", "ops",
                          "blocks", "layers", "trained_seq_len", "tower_parameters",
                          "checkpoint_prefix", "config", "seq_len", "module", "notes"});
    const auto name = document_.find("name");
    graph_.name = name ? name->text() : std::filesystem::path(document_.source()).stem().string();
    if (const auto trained = document_.find("trained_seq_len")) {
      graph_.trained_seq_len = trained->integer(1, kMaxDimensionSize, Kilo::Binary);
    }
    if (const auto usual = document_.find("seq_len"))
      graph_.usual_seq_len = usual->integer(1, kMaxUsualSeqLen, Kilo::Binary);
    if (const auto module = document_.find("module")) graph_.module = module->text();
    if (const auto notes = document_.find("notes")) {
      for (const JsonNode& note : notes->items())
        graph_.notes.push_back(shortened(note.text(), 500));
    }
    if (const auto towers = document_.find("tower_parameters")) {
      graph_.tower_parameters = towers->integer(0, 2 * kMaxTowerParameters);
    }
    if (const auto prefix = document_.find("checkpoint_prefix")) {
      graph_.checkpoint_prefix = prefix->text();
    }
    Json copy = {{"format", "graph"}, {"format_version", kFormatVersion}, {"name", graph_.name}};
    for (const auto& [key, member] : document_.members()) copy.emplace(key, Json(member.value()));
    graph_.document = std::make_shared<const Json>(std::move(copy));
  }

  /// Enters the graph's newest tensor into `scope`.
  void declare(const JsonNode& node, Scope& scope) {
    const std::string& name = graph_.tensors.back().name;
    check_name(name, node);
    if (graph_.tensors.size() > kMaxTensors) {
      node.fail("makes too many tensors",
                fmt::format("the limit is {}; a repeated layer is a block", kMaxTensors));
    }
    const bool reserved = name == kCarriedName && graph_.tensors.back().role != TensorRole::Carried;
    const int tensor = length(graph_.tensors) - 1;
    if (reserved || !scope.emplace(name, tensor).second ||
        !full_names_.insert(graph_.full_name(tensor)).second) {
      node.fail(fmt::format("the name '{}' is taken", name), "choose another");
    }
    declarations_.push_back(node);
  }

  void list_blocks() {
    if (document_.has("ops") == document_.has("blocks")) {
      document_.fail(R"(needs either "ops" or "blocks")",
                     R"(give "ops" for a plain network, or "blocks" for one with repeated layers)");
    }
    if (document_.has("ops")) {
      block_nodes_ = {document_};
      graph_.blocks = {{"main"}};
      return;
    }
    if (document_["blocks"].value().size() > kMaxBlocks)
      document_["blocks"].fail("has too many entries", fmt::format("give at most {}", kMaxBlocks));
    for (const auto& [name, node] : document_["blocks"].members()) {
      check_name(name, node);
      node.allow_keys({"parameters", "ops", "module"});
      block_nodes_.push_back(node);
      graph_.blocks.push_back({name});
      if (const auto module = node.find("module")) graph_.blocks.back().module = module->text();
    }
    if (graph_.blocks.empty()) document_["blocks"].fail("is empty", "add a block");
  }

  void list_layers() {
    std::vector<std::string> names;
    names.reserve(graph_.blocks.size());
    for (const Block& block : graph_.blocks) names.push_back(block.name);
    // The order of an object's keys means nothing in JSON, so several blocks need a list.
    const auto layers = names.size() > 1 ? document_["layers"] : document_.find("layers");
    int total = 0;
    for (const JsonNode& node : layers ? layers->items() : std::vector<JsonNode>{}) {
      node.allow_keys({"block", "repeat", "first_layer"});
      LayerRun run{node["block"].one_of(names)};
      if (const auto repeat = node.find("repeat")) run.count = repeat->count(1, kMaxLayers);
      const auto first = node.find("first_layer");
      run.first_layer = first ? first->count(0, kMaxLayers) : graph_.layer_count(run.block);
      total += run.count;
      if (total > kMaxLayers + 2)
        node.fail("makes too many layers", fmt::format("the limit is {}", kMaxLayers));
      graph_.layers.push_back(run);
    }
    for (int block = 0; block < length(names); ++block) {
      if (!layers) graph_.layers.push_back({block});
      if (graph_.layer_count(block) == 0) {
        block_nodes_[block].fail("is in no layer", R"(list it under "layers", or remove it)");
      }
    }
  }

  void read_run(int run) {
    const int index = graph_.layers[run].block;
    const int previous = run == 0 ? -1 : graph_.blocks[graph_.layers[run - 1].block].output;
    const Block& block = graph_.blocks[index];
    if (block.ops.empty()) read_block(index, previous);
    if (previous >= 0) check_follows(index, previous);
    if (graph_.layers[run].count > 1) check_follows(index, block.output);
  }

  void check_follows(int index, int previous) const {
    const int input = graph_.blocks[index].input;
    if (input < 0) {
      block_nodes_[index].fail("is the first layer, and cannot follow another one too",
                               "start with a block of its own that reads the graph's inputs");
    }
    const Dims& wanted = graph_.tensors[input].dims;
    const Dims& given = graph_.tensors[previous].dims;
    if (wanted != given) {
      block_nodes_[index].fail(
          fmt::format("takes [{}], but follows {}, which is [{}]", join(graph_.labels(wanted)),
                      graph_.full_name(previous), join(graph_.labels(given))),
          "a block must get the same dimensions in every layer");
    }
  }

  void read_block(int index, int previous) {
    const JsonNode& node = block_nodes_[index];
    Scope scope = shared_;
    if (previous >= 0) {
      graph_.blocks[index].input = length(graph_.tensors);
      graph_.tensors.push_back(
          {std::string(kCarriedName), TensorRole::Carried, graph_.tensors[previous].dims, index});
      graph_.tensors.back().frozen = graph_.tensors[previous].frozen && !may_follow_trained(index);
      declare(node, scope);
    }
    if (document_.has("blocks")) {
      for (const auto& [name, parameter] : node.members_of("parameters")) {
        read_parameter(name, parameter, index, graph_);
        declare(parameter, scope);
      }
    }
    for (const JsonNode& op : in_dependency_order(node["ops"])) read_operator(op, index, scope);
    if (is_final(index) && !graph_.ops.back().is_loss()) {
      const Json loss = {{"name", scope.contains("loss") ? "mean_square_loss" : "loss"},
                         {"op", "mean_square"},
                         {"inputs", {graph_.tensors.back().name}}};
      read_operator({loss, document_.source() + ": the loss added to the last block"}, index,
                    scope);
      graph_.assumptions.emplace_back("no loss is given: the mean square of the output");
    }
    finish_block(index);
    freeze_operators(index);
  }

  /// Freezes a tensor that only leads to an indexer's choices, as no gradient comes back from
  /// those.
  void freeze_if_unlearned(int index) {
    Tensor& tensor = graph_.tensors[index];
    if (!tensor.uses.empty() && !graph_.leaves_layer(index) &&
        std::ranges::none_of(tensor.uses, [&](Use use) { return graph_.returns_gradient(use); }))
      tensor.frozen = true;
  }

  /// Frozen operators have no backward pass, and so save nothing for it.
  void freeze_operators(int block) {
    for (const int index : graph_.blocks[block].ops | std::views::reverse) {
      Operator& op = graph_.ops[index];
      freeze_if_unlearned(op.output);
      if (!graph_.tensors[op.output].frozen) continue;
      op.rule.keeps_input.assign(op.inputs.size(), false);
      op.rule.keeps_output = false;
    }
  }

  /// Chooses the block's output, and lets later blocks name what it shares.
  void finish_block(int index) {
    Block& block = graph_.blocks[index];
    for (const int op : block.ops) {
      const int tensor = graph_.ops[op].output;
      if (!graph_.tensors[tensor].is_shared) {
        block.output = tensor;
        continue;
      }
      const auto repeats = [&](const LayerRun& run) { return run.block == index && run.count > 1; };
      if (std::ranges::any_of(graph_.layers, repeats))
        declarations_[tensor].fail(
            "is shared by a layer that is repeated",
            R"(give the layer that shares it an entry of its own in "layers")");
      shared_.emplace(graph_.tensors[tensor].name, tensor);
    }
    if (block.output >= 0 && graph_.tensors[block.output].selects)
      declarations_[block.output].fail("is the block's output, but holds an indexer's choices",
                                       "pass those on with `share`");
    if (block.output < 0)
      block_nodes_[index]["ops"].fail("only share tensors",
                                      "add the operator that makes the block's output");
  }

  /// Whether a layer of this block, other than its first, may come after a trained parameter.
  [[nodiscard]] bool may_follow_trained(int block) const {
    if (graph_.layer_count(block) == 1) return false;
    const auto trains = [](const JsonNode& owner) {
      return std::ranges::any_of(owner.members_of("parameters"),
                                 [](const auto& member) { return !states_frozen(member.second); });
    };
    const auto passes_gradients = [](const Tensor& tensor) {
      return tensor.is_shared && tensor.has_gradient();
    };
    return std::ranges::count(graph_.layers, block, &LayerRun::block) > 1 || trains(document_) ||
           std::ranges::any_of(graph_.tensors, passes_gradients) || trains(block_nodes_[block]);
  }

  /// Whether only frozen parameters lead to this operator, so that the backward pass skips it.
  [[nodiscard]] bool is_frozen(const Operator& op) const {
    const auto inputs = op.inputs | std::views::transform([&](int tensor) -> const Tensor& {
                          return graph_.tensors[tensor];
                        });
    // The windows of an image are data, as the image is.
    return (op.kind == OpKind::Unfold || std::ranges::any_of(inputs, &Tensor::frozen)) &&
           std::ranges::none_of(inputs, &Tensor::has_gradient);
  }

  [[nodiscard]] bool is_final(int block) const { return block == graph_.layers.back().block; }

  void read_operator(const JsonNode& node, int block, Scope& scope) {
    Operator op{node["op"].choice<OpKind>(), block};
    for (const JsonNode& input : node["inputs"].items()) op.inputs.push_back(look_up(input, scope));
    if (op.is_loss() && (!is_final(block) || graph_.layer_count(block) > 1)) {
      block_nodes_[block].fail("holds the loss, or is the last layer and repeated",
                               "end the layers with a block that stands once and holds the loss");
    }
    define_operator(op, graph_, node);
    for (int input = 0; input < length(op.inputs); ++input) {
      Tensor& used = graph_.tensors[op.inputs[input]];
      used.uses.push_back({length(graph_.ops), input});
      used.of_experts = used.of_experts || (op.kind == OpKind::Experts &&
                                            input >= kFirstExpertMatrix && used.dims.size() > 1);
      if (used.of_experts && used.uses.size() > 1)
        node["inputs"].fail(fmt::format("{} is used twice", used.name),
                            "a matrix of experts serves one operator");
    }
    const bool frozen = op.kind == OpKind::Indexer || is_frozen(op);
    if (frozen && op.is_loss())
      node.fail("has only frozen parameters before it", "leave something to train");
    Dims dims;
    for (const int factor : op.rule.output) dims.push_back(op.rule.factors[factor].dim);
    check_size(graph_, dims, 1, node);
    op.output = length(graph_.tensors);
    graph_.tensors.push_back({node["name"].text(), TensorRole::Activation, dims, block});
    graph_.tensors.back().frozen = frozen;
    graph_.tensors.back().is_shared = op.kind == OpKind::Share;
    if (op.kind == OpKind::Share)
      graph_.tensors.back().selects = graph_.tensors[op.inputs[0]].selects;
    if (op.kind == OpKind::Indexer)
      graph_.tensors.back().selects = op.as<IndexerOptions>().selection;
    declare(node["name"], scope);
    graph_.blocks[block].ops.push_back(length(graph_.ops));
    graph_.ops.push_back(std::move(op));
  }

  [[nodiscard]] int look_up(const JsonNode& name, const Scope& scope) const {
    const auto found = scope.find(name.text());
    if (found != scope.end()) {
      if (graph_.tensors[found->second].dims.empty())
        name.fail("is a loss", "nothing may follow it");
      return found->second;
    }
    std::vector<std::string> known;
    for (const auto& [word, tensor] : scope) known.push_back(word);
    name.fail(fmt::format("no tensor is called '{}'", name.text()), suggest(name.text(), known));
  }

  void check_losses() const {
    for (const Operator& op : graph_.ops) {
      if (!op.is_loss()) continue;
      const bool is_main = &op == &graph_.loss();
      if (is_main && op.as<LossAttributes>().weight != 1)
        declarations_[op.output].fail("is the last loss, but has a weight",
                                      "weigh the others against it");
      if (!is_main &&
          (op.kind == OpKind::CrossEntropy) != (graph_.loss().kind == OpKind::CrossEntropy))
        declarations_[op.output].fail(
            "is a loss that is not the last operator",
            "a cross_entropy can be added only to another, and a mean only to a mean");
    }
  }

  void check_all_used() const {
    for (int index = 0; index < length(graph_.tensors); ++index) {
      const Tensor& tensor = graph_.tensors[index];
      const bool is_output = tensor.block >= 0 && graph_.blocks[tensor.block].output == index;
      const bool is_loss = tensor.role == TensorRole::Activation && tensor.dims.empty();
      if (tensor.uses.empty() && !is_output && !is_loss) {
        declarations_[index].fail(fmt::format("'{}' is never used", tensor.name),
                                  tensor.role == TensorRole::Carried
                                      ? "read \"input\", the previous layer's output"
                                      : "use it or remove it; a block has one output");
      }
    }
    if (parameter_count(graph_) == 0) {
      document_.fail("has no parameters, so there is nothing to train", R"(add "parameters")");
    }
  }

  const JsonNode& document_;
  Graph graph_;
  Scope shared_;
  std::set<std::string> full_names_;  // by which plans know the tensors
  std::vector<JsonNode> block_nodes_;
  std::vector<JsonNode> declarations_;  // of each tensor
};

}  // namespace

Graph read_graph(const JsonNode& document) { return GraphReader(document).read(); }

}  // namespace tp_plan
