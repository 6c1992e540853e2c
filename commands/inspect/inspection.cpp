#include "commands/inspect/inspection.hpp"

#include <algorithm>

namespace tp_plan {

ModelSummary summarise(Graph graph) {
  constexpr std::int64_t kUsualSeqLen = 4096;
  ModelSummary summary;
  const auto parameters_of = [&](int block) {
    std::int64_t count = 0;
    for (const Tensor& tensor : graph.tensors) {
      if (tensor.role == TensorRole::Parameter && tensor.block == block && !tensor.is_constant)
        count += element_count(graph.shape_of(tensor.dims));
    }
    return count;
  };
  summary.shared_parameters = parameters_of(-1);
  for (const int block : graph.blocks_in_order()) {
    summary.blocks.push_back(
        {block, graph.blocks[block].name, graph.layer_count(block), parameters_of(block)});
  }
  if (graph.uses_dim(kSeqDim)) {
    summary.seq_len =
        graph.trained_seq_len > 0 ? std::min(kUsualSeqLen, graph.trained_seq_len) : kUsualSeqLen;
    if (graph.usual_seq_len > 0) summary.seq_len = graph.usual_seq_len;
  }
  graph.dims[kBatchDim].size = 1;
  graph.dims[kSeqDim].size = summary.seq_len;
  summary.flops_per_token = training_flops(graph) / static_cast<double>(summary.seq_len);
  return summary;
}

}  // namespace tp_plan
