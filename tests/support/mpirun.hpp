#pragma once

#include <string_view>

#include "support/skip.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {

inline bool has_mpi() {
  const bool found = !std::string_view(TP_PLAN_MPIEXEC).empty();
  if (!found) skip_for_lack_of("MPI");
  return found;
}

inline Words mpirun(int processes) {
  return {"OMPI_ALLOW_RUN_AS_ROOT=1",
          "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
          "OMPI_MCA_rmaps_base_oversubscribe=1",
          "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
          "ASAN_OPTIONS=detect_leaks=0",  // MPI's own
          TP_PLAN_MPIEXEC,
          "-np",
          std::to_string(processes)};
}

}  // namespace tp_plan::testing
