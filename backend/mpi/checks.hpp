#pragma once

#include <cstdint>
#include <string_view>

namespace tp_plan::mpi {

/// Throws a RunError with MPI's own words, unless `result` is success.
void check(int result, std::string_view call);

/// A library's caller may finalize MPI while it still holds objects that use it.
bool has_ended();

/// MPI counts in ints.
int as_count(std::int64_t count);

}  // namespace tp_plan::mpi
