#pragma once

#include <array>
#include <optional>

#include "backend/cuda/fused_instructions.hpp"
#include "backend/cuda/graph_recorder.hpp"
#include "backend/cuda/kernels/kernels.hpp"
#include "backend/cuda/timeline.hpp"
#include "backend/runtime/device.hpp"

namespace tp_plan::cuda {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int gpu) : gpu_(gpu) {}
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  void make_current() override;
  std::byte* prepare(const Program& program, int rank) override;
  std::byte* host_region() override { return host_.get(); }
  void upload(std::byte* data, std::span<const std::byte> host) override;
  void download(std::span<std::byte> host, const std::byte* data) override;

  void begin_step(const StepContext& context) override;
  void begin_instruction(const Instruction& instruction) override {
    timeline_->begin_instruction(instruction);
  }
  void end_instruction(int timer) override { timeline_->end_instruction(timer); }
  void launch(const KernelCall& call) override;
  void join_streams() override { timeline_->join_streams(); }
  std::vector<double> take_timers() override { return timeline_->take_timers(); }
  GraphRecorder* recorder() override { return &*recorder_; }

  void copy(std::byte* destination, const std::byte* source, std::int64_t bytes) override;
  void reduce(const PeerReduction& reduction) override;
  void wait_for_stream() override { timeline_->wait_for(timeline_->current_stream()); }

  std::int64_t finished_instructions() override;
  void abandon() override { timeline_->abandon(); }

  Timeline& timeline() { return *timeline_; }

 private:
  /// Acquires the resources that do not depend on the Program.
  void open();
  [[nodiscard]] bool is_on_host(const std::byte* data) const;

  int gpu_;
  // Memory comes first, so that it outlives what uses it.
  Memory arena_;
  Memory scratch_;
  PinnedMemory host_;
  std::int64_t host_bytes_ = 0;
  std::optional<Timeline> timeline_;
  Blas blas_;
  std::optional<FusedInstructions> fused_;
  std::optional<GraphRecorder> recorder_;
  Queue queue_;
  Span<float> peer_totals_;
  std::array<float, kLossScales> loss_scales_{};  // as the device has them
};

}  // namespace tp_plan::cuda
