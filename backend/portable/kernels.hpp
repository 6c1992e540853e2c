#pragma once

#include "backend/portable/attention_residual.hpp"
#include "backend/portable/convolution.hpp"
#include "backend/portable/elementwise.hpp"
#include "backend/portable/indexer.hpp"
#include "backend/portable/mix_streams.hpp"
#include "backend/portable/muon.hpp"
#include "backend/portable/pool.hpp"
#include "backend/portable/positions.hpp"
#include "backend/portable/product.hpp"
#include "backend/portable/recurrence.hpp"
#include "backend/portable/recurrence_backward.hpp"
#include "backend/portable/routing.hpp"
#include "backend/portable/rowwise.hpp"
#include "backend/portable/sparse_attention.hpp"
#include "backend/portable/stream_weights.hpp"
#include "backend/portable/windows.hpp"
#include "core/error.hpp"

namespace tp_plan::portable {

template <class Device>
void compute(const Device& device, const KernelCall& call) {
  switch (call.kernel->kind) {
    case KernelKind::Product: product(device, call); break;
    case KernelKind::InverseRoot: inverse_root(device, call); break;
    case KernelKind::Edges: edges(device, call); break;
    case KernelKind::Convolution: convolution(device, call); break;
    case KernelKind::ConvolutionWeights: convolution_weights(device, call); break;
    case KernelKind::Pool: pool(device, call); break;
    case KernelKind::PoolBackward: pool_backward(device, call); break;
    case KernelKind::PoolBias: pool_bias(device, call); break;
    case KernelKind::Recurrence: recurrence(device, call); break;
    case KernelKind::RecurrenceBackward: recurrence_backward(device, call); break;
    case KernelKind::Indexer: indexer(device, call); break;
    case KernelKind::SparseAttention: sparse_attention(device, call); break;
    case KernelKind::SparseAttentionBackward: sparse_attention_backward(device, call); break;
    case KernelKind::StreamWeights:
    case KernelKind::StreamWeightsBackward: stream_weights(device, call); break;
    case KernelKind::MixStreams: mix_streams(device, call); break;
    case KernelKind::MixStreamsBackward: mix_streams_backward(device, call); break;
    case KernelKind::AttentionResidual:
    case KernelKind::AttentionResidualBackward: attention_residual(device, call); break;
    case KernelKind::CloseExperts: close_experts(device, call); break;
    case KernelKind::ScaleChoices: scale_choices(device, call); break;
    case KernelKind::ScaleChoicesBackward: scale_choices_backward(device, call); break;
    case KernelKind::TakePositions: take_positions(device, call); break;
    case KernelKind::PutPositions: put_positions(device, call); break;
    case KernelKind::Elementwise: elementwise(device, call); break;
    case KernelKind::Rowwise:
    case KernelKind::RowwiseBackward: rowwise(device, call); break;
    case KernelKind::Unfold: unfold(device, call); break;
    case KernelKind::Fold: fold(device, call); break;
    case KernelKind::Concat: concat(device, call); break;
    case KernelKind::TableRotary: table_rotary(device, call); break;
    case KernelKind::MuonMomentum: muon_momentum(device, call); break;
    case KernelKind::MuonNormalise: muon_normalise(device, call); break;
    case KernelKind::MuonUpdate: muon_update(device, call); break;
    default: fail_invariant("a kernel that each device has by itself was run as a portable one");
  }
}

}  // namespace tp_plan::portable
