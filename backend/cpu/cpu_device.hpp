#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>

#include "backend/cpu/thread_pool.hpp"
#include "backend/runtime/busy_clock.hpp"
#include "backend/runtime/device.hpp"

namespace tp_plan {

/// Runs instructions one by one in the order of their issue, which satisfies every stream and
/// event. Kernels compute in fp32: 16-bit operands are widened first, and results are rounded once.
class CpuDevice final : public Device {
 public:
  CpuDevice(const BusyClock& clock, int threads) : clock_(clock), pool_(threads) {}

  void make_current() override {}
  std::byte* prepare(const Program& program, int rank) override;
  std::byte* host_region() override { return host_; }
  void upload(std::byte* data, std::span<const std::byte> host) override;
  void download(std::span<std::byte> host, const std::byte* data) override;

  void begin_instruction(const Instruction& /*instruction*/) override {
    instruction_start_s_ = clock_.seconds();
  }
  void end_instruction(int timer) override;
  void launch(const KernelCall& call) override;
  void join_streams() override {}
  std::vector<double> take_timers() override;

  void copy(std::byte* destination, const std::byte* source, std::int64_t bytes) override;
  void reduce(const PeerReduction& reduction) override;
  void wait_for_stream() override {}

  std::int64_t finished_instructions() override { return finished_; }
  void abandon() override {}

  /// What a rank allocates beside its arena, for the widened operands of one kernel.
  static std::int64_t widening_bytes(const StageProgram& stage_program, const Mesh& mesh);

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }
  };

  const BusyClock& clock_;
  cpu::ThreadPool pool_;
  std::unique_ptr<std::byte, Free> arena_;
  std::byte* host_ = nullptr;  // follows the arena, in the same allocation
  std::vector<float> widened_;
  std::vector<double> timers_;
  double instruction_start_s_ = 0;
  std::atomic<std::int64_t> finished_ = 0;
};

}  // namespace tp_plan
