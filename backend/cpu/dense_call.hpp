#pragma once

#include <cstddef>
#include <vector>

#include "backend/runtime/kernel_call.hpp"

namespace tp_plan::cpu {

/// The CPU's kernels take only dense operands. A GPU's Program also has some with a token stride,
/// and CPU ranks verify it on dense copies of those.
class DenseCall {
 public:
  static bool is_needed(const KernelCall& call);

  explicit DenseCall(const KernelCall& strided);
  DenseCall(const DenseCall&) = delete;
  DenseCall& operator=(const DenseCall&) = delete;
  ~DenseCall() = default;

  [[nodiscard]] const KernelCall& call() const { return dense_; }
  /// Copies the results to the places that the strided call has for them.
  void write_back() const;

 private:
  struct Copy {
    TensorLayout layout;
    std::vector<std::byte> values;
  };

  const KernelCall& strided_;
  KernelCall dense_;
  std::vector<Copy> copies_;
};

}  // namespace tp_plan::cpu
