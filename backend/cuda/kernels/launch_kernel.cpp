#include "backend/cuda/kernels/kernels.hpp"
#include "core/error.hpp"

namespace tp_plan::cuda {

void launch_kernel(const Queue& queue, const KernelCall& call) {
  switch (call.kernel->kind) {
    case KernelKind::Matmul: matmul(queue, call); break;
    case KernelKind::TiledAttention: tiled_attention(queue, call); break;
    case KernelKind::TiledAttentionBackward: tiled_attention_backward(queue, call); break;
    case KernelKind::Norm: norm(queue, call); break;
    case KernelKind::NormBackward: norm_backward(queue, call); break;
    case KernelKind::Activation: activation(queue, call); break;
    case KernelKind::ActivationBackward: activation_backward(queue, call); break;
    case KernelKind::Rotary: rotary(queue, call); break;
    case KernelKind::Embedding: embedding(queue, call); break;
    case KernelKind::EmbeddingBackward: embedding_backward(queue, call); break;
    case KernelKind::Add: add(queue, call); break;
    case KernelKind::Sum: sum(queue, call); break;
    case KernelKind::Permute: permute(queue, call); break;
    case KernelKind::Copy: copy(queue, call); break;
    case KernelKind::Pack: pack(queue, call); break;
    case KernelKind::Unpack: unpack(queue, call); break;
    case KernelKind::Zero: start_sum(queue, output(call.outputs[0])); break;
    case KernelKind::Dropout: dropout(queue, call); break;
    case KernelKind::RowMax: row_max(queue, call); break;
    case KernelKind::RowSums: row_sums(queue, call); break;
    case KernelKind::CrossEntropy: cross_entropy(queue, call); break;
    case KernelKind::CrossEntropyBackward: cross_entropy_backward(queue, call); break;
    case KernelKind::SquareSum: square_sum(queue, call); break;
    case KernelKind::Scale: scale(queue, call); break;
    case KernelKind::AdamW: adamw(queue, call); break;
    case KernelKind::Route: route(queue, call); break;
    case KernelKind::RouteBackward: route_backward(queue, call); break;
    case KernelKind::Dispatch: dispatch(queue, call); break;
    case KernelKind::Combine: combine(queue, call); break;
    case KernelKind::MergeAttention: merge_attention(queue, call); break;
    case KernelKind::Sgd: sgd(queue, call); break;
    case KernelKind::AttentionSink: sink(queue, call); break;
    case KernelKind::AttentionSinkBackward: sink_backward(queue, call); break;
    case KernelKind::Join: join(queue, call); break;
    case KernelKind::Slice: slice(queue, call); break;
    case KernelKind::CacheWrite: cache_write(queue, call); break;
    case KernelKind::CachedAttention: cached_attention(queue, call); break;
    case KernelKind::ExpertMatmul: expert_matmul(queue, call); break;
    case KernelKind::ExpertSum: expert_sum(queue, call); break;
    case KernelKind::CountChoices: count_choices(queue, call); break;
    case KernelKind::Balance: balance(queue, call); break;
    case KernelKind::LastToken: last_token(queue, call); break;
    case KernelKind::RowBest: row_best(queue, call); break;
    case KernelKind::Sample: sample(queue, call); break;
    case KernelKind::Latest: latest(queue, call); break;
    case KernelKind::Advance: advance(queue, call); break;
    case KernelKind::Product:
    case KernelKind::InverseRoot:
    case KernelKind::Edges:
    case KernelKind::Convolution:
    case KernelKind::ConvolutionWeights:
    case KernelKind::Pool:
    case KernelKind::PoolBackward:
    case KernelKind::PoolBias:
    case KernelKind::Recurrence:
    case KernelKind::RecurrenceBackward:
    case KernelKind::Indexer:
    case KernelKind::SparseAttention:
    case KernelKind::SparseAttentionBackward:
    case KernelKind::StreamWeights:
    case KernelKind::StreamWeightsBackward:
    case KernelKind::MixStreams:
    case KernelKind::MixStreamsBackward:
    case KernelKind::AttentionResidual:
    case KernelKind::AttentionResidualBackward:
    case KernelKind::CloseExperts:
    case KernelKind::ScaleChoices:
    case KernelKind::ScaleChoicesBackward:
    case KernelKind::TakePositions:
    case KernelKind::PutPositions:
    case KernelKind::Elementwise:
    case KernelKind::Rowwise:
    case KernelKind::RowwiseBackward:
    case KernelKind::Unfold:
    case KernelKind::Fold:
    case KernelKind::Concat:
    case KernelKind::TableRotary:
    case KernelKind::MuonMomentum:
    case KernelKind::MuonNormalise:
    case KernelKind::MuonUpdate: portable_kernel(queue, call); break;
    case KernelKind::Attention:
    case KernelKind::AttentionBackward:
    case KernelKind::Custom:
    case KernelKind::Softmax:
    case KernelKind::PagedAttention:
    case KernelKind::Stall: fail_invariant("a kernel that has no entry here was launched");
  }
}

}  // namespace tp_plan::cuda
