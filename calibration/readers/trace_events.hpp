#pragma once

#include <functional>
#include <optional>
#include <string>

// Reads a trace of PyTorch's profiler event by event. It can have millions of values, nearly all of
// no use here, so no document is built.

namespace tp_plan {

struct TraceEvent {
  std::string name;
  std::string category;
  std::string collective;  // of a kernel of NCCL, where PyTorch has named it
  double start_us = 0;
  double duration_us = 0;
  double device = 0;
  std::optional<double> correlation;  // ties a kernel to the call that launched it
};

struct TraceHeader {
  std::optional<double> rank;
  std::optional<double> world_size;
  std::string gpu;  // the first of the host's
  double gpu_bytes = 0;
};

/// Calls `visit` for each event. Text that is no JSON is an InputError.
TraceHeader read_trace_events(const std::string& path, const std::string& text,
                              const std::function<void(const TraceEvent&)>& visit);

}  // namespace tp_plan
