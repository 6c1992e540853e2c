#pragma once

#include <cstdint>
#include <string>

// What a test can ask of the doubles of the CUDA runtime, cuBLAS and NCCL.

namespace tp_plan::doubles {

enum class Fault : std::uint8_t {
  None,
  DroppedEventWait,       // cudaStreamWaitEvent does nothing
  WrongLeadingDimension,  // products read their first operand with a wrong one
  StalledGpu,             // GPU 1 stops making progress after its first few collectives
  NcclAsyncError,         // after a few collectives, NCCL stops and reports a remote error
  NcclPeerFailsToJoin,    // GPU 1 cannot make its communicator, so the others wait for ever
  WrongFusedAttention,    // its numbers are wrong
  NoFusedAttention,       // make_fused_attention throws a RunError
};

struct Machine {
  int gpus = 4;
  bool has_driver = true;
  std::int64_t memory_bytes = std::int64_t{16} << 30;  // of each GPU
  int nvlink_domain = 8;  // this many consecutive GPUs share NVLink; 1 for none
  std::string name = "NVIDIA H100 80GB HBM3";
  int major = 9;           // of the compute capability
  std::uint64_t seed = 1;  // orders streams, blocks and threads
  Fault fault = Fault::None;
  std::int64_t fused_workspace_bytes = 1024;
  std::int64_t pinnable_bytes = std::int64_t{16} << 30;  // of the host
};

/// Starts afresh, and forgets all handles. No other thread may be in a call. Until the first reset
/// the machine comes from DOUBLES_GPUS, DOUBLES_MEMORY_MIB, DOUBLES_SEED, DOUBLES_NO_DRIVER and
/// DOUBLES_FAULT (a Fault's name, as `StalledGpu`).
void reset(const Machine& machine);

/// The first broken rule, or nothing. From then on calls fail, and their error's text is this.
std::string violation();

/// Since the last reset, over all threads. Work counts when it is enqueued.
struct Counts {
  std::int64_t allocations = 0;
  std::int64_t host_waits = 0;  // calls that wait for a stream or an event, or poll one
  std::int64_t kernels = 0;
  std::int64_t products = 0;
  std::int64_t collectives = 0;  // each rank's call counts, and so do sends and receives
  std::int64_t fused_attentions = 0;
  std::int64_t graph_launches = 0;  // the calls in a graph count only when they are captured
  std::int64_t live_handles =
      0;  // allocations, streams, events, cuBLAS handles, communicators, graphs
};
Counts counts();

}  // namespace tp_plan::doubles
