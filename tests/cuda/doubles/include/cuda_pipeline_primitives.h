#pragma once

// Takes the place of NVIDIA's header of this name. A copy spoils its destination at once, and
// arrives only when its thread waits for it, so that both ends of its lifetime show.

#include <cstddef>

namespace tp_plan::doubles {

void start_copy(void* into, const void* from, std::size_t bytes);
void commit_copies();
void wait_for_copies(std::size_t batches_left);

}  // namespace tp_plan::doubles

inline void __pipeline_memcpy_async(void* into, const void* from, std::size_t bytes) {
  tp_plan::doubles::start_copy(into, from, bytes);
}
inline void __pipeline_commit() { tp_plan::doubles::commit_copies(); }
inline void __pipeline_wait_prior(std::size_t prior) { tp_plan::doubles::wait_for_copies(prior); }
