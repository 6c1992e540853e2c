#include <cuda_pipeline_primitives.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "tests/cuda/doubles/kernels/block.hpp"

namespace tp_plan::doubles {

void start_copy(void* into, const void* from, std::size_t bytes) {
  Block& block = Block::running();
  if (bytes != 4 && bytes != 8 && bytes != 16)
    block.fail("an asynchronous copy is not of 4, 8 or 16 bytes");
  if ((reinterpret_cast<std::uintptr_t>(into) | reinterpret_cast<std::uintptr_t>(from)) % bytes !=
      0)
    block.fail("an asynchronous copy is not aligned to its size");
  std::memset(into, 0xFF, bytes);  // NaN in every type
  block.pending_copies().push_back({into, from, bytes});
}

void commit_copies() {
  for (PendingCopy& copy : Block::running().pending_copies()) ++copy.commits;
}

void wait_for_copies(std::size_t batches_left) {
  std::erase_if(Block::running().pending_copies(), [&](const PendingCopy& copy) {
    const bool is_due = copy.commits > batches_left;
    if (is_due) std::memcpy(copy.into, copy.from, copy.bytes);
    return is_due;
  });
}

}  // namespace tp_plan::doubles
