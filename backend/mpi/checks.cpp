#include "backend/mpi/checks.hpp"

#include <fmt/format.h>
#include <mpi.h>

#include <array>
#include <limits>

#include "core/error.hpp"

namespace tp_plan::mpi {

void check(int result, std::string_view call) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int size = 0;
  if (MPI_Error_string(result, text.data(), &size) != MPI_SUCCESS) size = 0;
  throw RunError(
      fmt::format("{} failed with code {}: {}", call, result, std::string_view(text.data(), size)));
}

bool has_ended() {
  int ended = 0;
  return MPI_Finalized(&ended) != MPI_SUCCESS || ended != 0;
}

int as_count(std::int64_t count) {
  if (count <= std::numeric_limits<int>::max()) return static_cast<int>(count);
  throw RunError(
      fmt::format("a message of {} elements is more than MPI can count\n  plan with a larger --tp "
                  "or a smaller --micro-batch",
                  count));
}

}  // namespace tp_plan::mpi
