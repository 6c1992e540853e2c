#pragma once

#include <string_view>

// Tells from the name of a GPU kernel what it does.

namespace tp_plan {

// Kinds that a prediction's breakdown does not have.
constexpr std::string_view kConvolutionKernels = "convolution";
constexpr std::string_view kExpertExchangeKernels = "expert exchange";
constexpr std::string_view kOtherKernels = "other kernels";

/// The line of a prediction's breakdown that the kernel belongs to, or one of the kinds above.
/// `collective` is what PyTorch calls a kernel of NCCL, which runs an all-to-all as sends.
std::string_view kind_of_kernel(std::string_view name, std::string_view collective);

}  // namespace tp_plan
