#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "commands/common/attention_check.hpp"
#include "coordinator/distributions.hpp"
#include "coordinator/lowered_operation.hpp"
#include "coordinator/operator_graph.hpp"
#include "core/arithmetic.hpp"
#include "planner/lowering/block_lowering.hpp"
#include "planner/search/strategies/choices.hpp"
#include "planner/search/strategies/strategy_names.hpp"

namespace tp_plan {
namespace {

/// Whether backward reads a buffer that forward wrote and the caller does not hold, such as
/// attention's log-sum-exp.
bool reads_from(const Loop& backward, const Loop& forward, const Mesh& mesh) {
  const auto buffers = [&](const Loop& loop, bool Access::* how) {
    std::set<int> found;
    for (const Instruction& instruction : loop.instructions) {
      for (const Access& access : accesses_of(instruction.action, mesh)) {
        if (access.*how) found.insert(access.ref.buffer);
      }
    }
    return found;
  };
  const std::set<int> written = buffers(forward, &Access::writes);
  return std::ranges::any_of(buffers(backward, &Access::reads),
                             [&](int buffer) { return written.contains(buffer); });
}

/// The names of the strategies that match the caller's choice of split.
std::vector<std::string> names_of_split(Split split) {
  std::vector<std::string> names = dims_cut_by(split);
  switch (split) {
    case Split::Row: return {"row"};
    case Split::Column: return {"column"};
    case Split::Block2d: return {"2d"};
    case Split::Replicated: return {"replicated"};
    case Split::Vocabulary: names.insert(names.begin(), "vocabulary"); break;
    case Split::AttentionHead: names.insert(names.begin(), "head"); break;
    default: break;
  }
  return names;
}

class OperatorLowering {
 public:
  OperatorLowering(const OperationRequest& request, const Setting& setting)
      : request_(request), plan_(setting.plan), mesh_(plan_.layout.mesh()) {
    plan_.graph = operator_graph(request);
    plan_.workload.seq_len = plan_.graph.dims[kSeqDim].size;
    for (const Distribution& input : request.inputs) {
      const Sharding sharding = layout_of(input, mesh_).sharding;
      const auto known = std::ranges::find(inputs_, input.name, &Distribution::name);
      if (known == inputs_.end()) {
        inputs_.push_back(distribution_of(input.name, input.dims, sharding, mesh_));
        plan_.tensor_shardings.push_back({sharding});
      } else if (known->dims != input.dims || layout_of(*known, mesh_).sharding != sharding) {
        refuse(fmt::format("two different inputs are called '{}'", input.name), "rename one");
      }
    }
    plan_.tensor_shardings.emplace_back();
  }

  void tile_attention() { plan_.cluster.device.attention = AttentionMethod::Tiled; }

  /// Lowers each strategy that the caller allows, and returns the fastest in forward and backward
  /// together.
  LoweredOperation best() {
    std::optional<LoweredOperation> quickest;
    const auto seconds = [](const LoweredOperation& each) {
      return each.forward.requirements.predicted_s + each.backward->requirements.predicted_s;
    };
    for (const Strategy& strategy : candidates()) {
      LoweredOperation lowered = lower_with(strategy);
      if (!quickest || seconds(lowered) < seconds(*quickest)) quickest = std::move(lowered);
    }
    return std::move(*quickest);
  }

 private:
  [[nodiscard]] const Operator& op() const { return plan_.graph.ops[0]; }

  [[noreturn]] void refuse(const std::string& problem, const std::string& remedy) const {
    throw InputError(fmt::format("operation '{}': {}", request_.id, problem), remedy);
  }

  [[nodiscard]] std::vector<Strategy> candidates() const {
    std::vector<Strategy> all =
        all_shardings(plan_, factor_dims(op().rule), legal_placements(op().rule));
    const auto* const split = std::get_if<Split>(&request_.strategy.choice);
    if (mesh_.size() > 1 && (split == nullptr || *split != Split::Automatic)) keep_chosen(all);
    std::erase_if(all, [&](const Strategy& strategy) { return !has_its_ids(strategy); });
    if (all.empty())
      refuse("its ids are not on the ranks that need them",
             "`partition` them as Replicated, or as the work is cut");
    return all;
  }

  void keep_chosen(std::vector<Strategy>& all) const {
    std::vector<PinWords> pins;
    if (const auto* split = std::get_if<Split>(&request_.strategy.choice)) {
      check_grid_suits(*split, request_.id, mesh_);
      for (const std::string& name : names_of_split(*split)) pins.push_back({name});
    } else {
      pins = {words_for_axes(std::get<PinWords>(request_.strategy.choice), request_.id, mesh_)};
    }
    std::set<std::string> possible;
    for (const Strategy& strategy : all) {
      for (const std::string& name : placement_names(plan_.graph, op(), strategy[0]))
        possible.insert(name);
    }
    std::erase_if(all, [&](const Strategy& strategy) {
      return std::ranges::none_of(
          pins, [&](const PinWords& pin) { return meets_pin(pin, plan_, op(), strategy); });
    });
    if (!all.empty()) return;
    refuse(fmt::format("this {} cannot be split by {} over {} ranks", request_.kind,
                       join(pins[0], ","), mesh_.size()),
           "use Split::Automatic, or one of: " + join({possible.begin(), possible.end()}));
  }

  /// Token ids and labels are never communicated, so each rank must already hold the part that the
  /// strategy needs.
  [[nodiscard]] bool has_its_ids(const Strategy& strategy) const {
    for (int input = 0; input < length(op().inputs); ++input) {
      if (!plan_.graph.tensors[op().inputs[input]].holds_ids()) continue;
      const Sharding& stored = plan_.tensor_shardings[op().inputs[input]].sharding;
      if (axes_with(stored, {}) != mesh_.all_axes() &&
          stored != as_stored(input_sharding(op().rule, strategy, input)))
        return false;
    }
    return true;
  }

  LoweredOperation lower_with(const Strategy& strategy) {
    plan_.strategies = {strategy};
    std::vector<Extent> dims;
    for (const int dim : plan_.graph.tensors.back().dims)
      dims.push_back({plan_.graph.dims[dim].name, plan_.graph.dims[dim].size});
    const Sharding produced = as_stored(output_sharding(op().rule, strategy));
    Sharding& stored = plan_.tensor_shardings.back().sharding;
    stored = request_.output
                 ? sharding_for(request_.id, dims, *request_.output, mesh_)
                 : with_placement(produced, axes_with(produced, {PlacementKind::Partial}), {});
    output_ = distribution_of(request_.id, dims, stored, mesh_);

    LoweredOperation lowered;
    lowered.id = request_.id;
    lowered.kind = name_of(op().kind);
    lowered.strategy = strategy_name(plan_, 0);
    for (const Distribution& input : request_.inputs)
      lowered.inputs.push_back(*std::ranges::find(inputs_, input.name, &Distribution::name));
    lowered.output = output_;
    lowered.forward = forward();
    lowered.backward = backward();
    return lowered;
  }

  /// Binds a buffer to each input, and one to the operator's result.
  std::vector<OperandBinding> bind_values(ProgramWriter& writer, FixedTensors& fixed) const {
    const Graph& graph = plan_.graph;
    const Strategy& strategy = plan_.strategies[0];
    std::vector<OperandBinding> bindings;
    for (int index = 0; index < length(inputs_); ++index) {
      const Tensor& tensor = graph.tensors[index];
      const Sharding sharding = tensor.holds_ids()
                                    ? input_sharding(op().rule, strategy, tensor.uses[0].input)
                                    : plan_.tensor_shardings[index].sharding;
      fixed[index].value = writer.keep(tensor.name, writer.emitter().value_layout(index, sharding));
      bindings.push_back({inputs_[index], fixed[index].value, false,
                          tensor.holds_ids() ? graph.id_range(index) : 0,
                          tensor.holds_ids() && op().is_loss()});
    }
    const Sharding result = op().is_loss() ? output_sharding(op().rule, strategy)
                                           : plan_.tensor_shardings.back().sharding;
    fixed[op().output].value =
        writer.keep(request_.id, writer.emitter().value_layout(op().output, result));
    return bindings;
  }

  [[nodiscard]] BoundProgram forward() const {
    ProgramWriter writer(plan_);
    ProgramRecorder& emitter = writer.emitter();
    FixedTensors fixed;
    std::vector<OperandBinding> inputs = bind_values(writer, fixed);
    lower_block(plan_.graph.blocks[0], fixed, {}, writer.loop(), emitter);
    Operand result = fixed[op().output].value;
    const TensorLayout wanted =
        emitter.value_layout(op().output, plan_.tensor_shardings.back().sharding);
    if (result.layout != wanted) {  // A loss is still a partial sum here.
      const Operand terms = std::exchange(result, writer.keep(request_.id, wanted));
      emitter.convert(terms, result);
    }
    return std::move(writer).finish(std::move(inputs), {{output_, result}});
  }

  [[nodiscard]] BoundProgram backward() const {
    ProgramWriter writer(plan_);
    FixedTensors fixed;
    std::vector<OperandBinding> inputs = bind_values(writer, fixed);
    std::vector<OperandBinding> outputs;
    for (auto& [index, buffers] : fixed) {
      const Tensor& tensor = plan_.graph.tensors[index];
      if (!tensor.has_gradient() || tensor.dims.empty()) continue;
      buffers.gradient = writer.keep(
          "gradient of " + tensor.name,
          writer.emitter().gradient_layout(index, plan_.tensor_shardings[index].sharding));
      const bool is_given = index == op().output;
      (is_given ? inputs : outputs)
          .push_back({gradient_distribution(is_given ? output_ : inputs_[index], mesh_),
                      buffers.gradient, true});
    }
    Loop again;
    Loop& own = writer.loop();
    lower_block(plan_.graph.blocks[0], {fixed, {}}, Recompute::None, {again, own, own},
                writer.emitter());
    if (reads_from(own, again, mesh_))
      own.instructions.insert(own.instructions.begin(), again.instructions.begin(),
                              again.instructions.end());
    return std::move(writer).finish(std::move(inputs), std::move(outputs));
  }

  const OperationRequest& request_;
  Plan plan_;
  Mesh mesh_;
  std::vector<Distribution> inputs_;  // as the graph's tensors
  Distribution output_;
};

}  // namespace

LoweredOperation lower_operator(const OperationRequest& request, const Setting& setting) {
  OperatorLowering lowering(request, setting);
  LoweredOperation lowered = lowering.best();
  if (setting.context.gpus == nullptr) return lowered;
  const auto fault = fused_attention_fault(lowered.forward.program, setting.context);
  if (!fault) return lowered;
  setting.reporter.note(
      fmt::format("operation '{}' runs tiled, which is slower: {}", request.id, *fault));
  lowering.tile_attention();
  return lowering.best();
}

}  // namespace tp_plan
