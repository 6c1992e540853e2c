#include "planner/lowering/ops/expert_rows.hpp"

#include <utility>

#include "cost/price.hpp"

namespace tp_plan {
namespace {

std::shared_ptr<const Routing> read_on_device(Routing routing) {
  routing.on_device = true;
  return std::make_shared<const Routing>(routing);
}

}  // namespace

ExpertRows::ExpertRows(Emitter& emitter, std::shared_ptr<const Routing> routing, DType dtype,
                       bool is_grouped)
    : emitter(emitter), routing_(std::move(routing)), dtype_(dtype) {
  if (is_grouped) grouped_ = routing_->on_device ? routing_ : read_on_device(*routing_);
}

Operand ExpertRows::counts() const {
  return {routing_->counts, emitter.on_each_rank(DType::Int32, {routing_->counts_bytes() / 4})};
}

void ExpertRows::elementwise(KernelKind kind, std::vector<Operand> inputs,
                             std::vector<Operand> outputs, KernelOptions options) const {
  // If the host does not know the row counts, the kernel runs over the unused rows too.
  emitter.emit(Kernel{kind, std::move(inputs), std::move(outputs), std::move(options),
                      routing_->on_device ? nullptr : routing_});
}

void ExpertRows::gemm(std::vector<Operand> inputs, const Operand& result,
                      MatmulOptions options) const {
  if (grouped_) inputs.insert(inputs.begin() + 2, counts());
  emitter.emit(Kernel{grouped_ ? KernelKind::ExpertMatmul : KernelKind::Matmul,
                      std::move(inputs),
                      {result},
                      options,
                      grouped_ ? grouped_ : routing_});
}

void ExpertRows::sum(const Operand& rows, const Operand& sums) const {
  emitter.emit(grouped_ ? Kernel{KernelKind::ExpertSum, {rows, counts()}, {sums}, {}, grouped_}
                        : Kernel{KernelKind::Sum, {rows}, {sums}, DimensionMap{1}, routing_});
}

bool is_faster_grouped(const Routing& routing, const Operand& matrices, DType dtype,
                       const Emitter& emitter) {
  const Shape& shape = matrices.layout.shape;
  Kernel product{KernelKind::Matmul,
                 {{{}, emitter.on_each_rank(dtype, {routing.held_rows, shape[2]})}, matrices},
                 {{{}, ExpertRows::inner_layout(routing, dtype, shape[1])}},
                 ExpertRows::kProject,
                 std::make_shared<const Routing>(routing)};
  const auto seconds = [&] {
    return modelled_seconds(signature_of(product, emitter.mesh, emitter.plan.platform()),
                            emitter.plan.cluster);
  };
  const double one_by_one_s = seconds();
  product.kind = KernelKind::ExpertMatmul;
  product.routing = read_on_device(routing);
  // The host's wait for the counts idles the GPU for at least as long as a launch does.
  return seconds() <= one_by_one_s + emitter.plan.cluster.device.default_rates.latency_s;
}

}  // namespace tp_plan
