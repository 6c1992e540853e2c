#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <nccl.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "doubles/control.hpp"
#include "tests/cuda/doubles/machine/memory.hpp"
#include "tests/cuda/doubles/machine/registry.hpp"
#include "tests/cuda/doubles/machine/scheduler.hpp"

namespace tp_plan::doubles {

struct Event;
struct CapturedWork;
struct BlasHandle;
struct Communicator;
struct Fabric;

/// All that a reset replaces. One lock guards it, and stream work runs under that lock.
struct World {
  explicit World(const Machine& described);

  /// Refuses the default streams, which would order work behind the program's back.
  [[nodiscard]] std::shared_ptr<Stream> stream_of(cudaStream_t handle) const;
  void require_current(int gpu, const char* what) const;
  [[nodiscard]] bool has_gpu(int gpu) const { return gpu >= 0 && gpu < machine.gpus; }
  [[nodiscard]] bool share_nvlink(int first, int second) const;

  /// Checks the accesses against the allocations and the other streams, and enqueues.
  void submit(Stream& stream, const Origin& origin, std::vector<Access> accesses, Work work);
  /// For work that waits for nothing outside its stream.
  void submit(Stream& stream, const Origin& origin, std::vector<Access> accesses,
              Nanoseconds duration, std::function<void()> run);

  /// Runs work for a while, and says whether `done` holds then.
  bool poll(const std::function<bool()>& done);
  /// Runs work until `done` holds, and lets other threads call while there is none.
  void wait_until(const std::function<bool()>& done);
  void wait_for(const Mark& mark);
  void throw_if_violated() const;

  Machine machine;
  Counts counts;
  std::string violation;
  DeviceMemory memory;
  Scheduler scheduler;
  Registry<cudaStream_t, Stream> streams{"stream"};
  Registry<cudaEvent_t, Event> events{"event"};
  Registry<cudaGraph_t, CapturedWork> graphs{"graph"};
  Registry<cudaGraphExec_t, CapturedWork> launchable_graphs{"executable graph"};
  Registry<cublasHandle_t, BlasHandle> blas_handles{"cuBLAS handle"};
  Registry<ncclComm_t, Communicator> communicators{"communicator"};
  std::shared_ptr<Fabric> fabric;  // made by the first NCCL call that needs it
  std::uintptr_t identity = fresh_handle();
};

struct HostThread {
  std::uintptr_t world = 0;
  int gpu = 0;
  cudaError_t last_error = cudaSuccess;
};

std::mutex& world_lock();
// These need the lock.
World& the_world();
void replace_world(const Machine& machine);
HostThread& host_thread();

/// Calls that release something still do so after a violation, so that a program can clean up.
enum class AfterViolation : std::uint8_t { Skip, Run };

/// The frame of each public call. False if a rule is broken, by this call or an earlier one.
bool enter(const Origin& origin, const std::function<void(World&)>& body,
           AfterViolation after = AfterViolation::Skip);

/// Never freed, as NVIDIA's error strings stay valid for good.
const char* lasting_text(const std::string& text);

}  // namespace tp_plan::doubles
