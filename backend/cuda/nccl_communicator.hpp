#pragma once

#include <nccl.h>

#include <map>
#include <string>
#include <vector>

#include "backend/cuda/graph_recorder.hpp"
#include "backend/cuda/timeline.hpp"
#include "backend/device.hpp"

namespace tp_plan::cuda {

/// All ranks issue their calls in the Program's order, and NCCL is asked to start a GPU's calls in
/// that order across streams. So its rule for several communicators holds.
class NcclCommunicator final : public Communicator {
 public:
  static std::string new_rendezvous();

  NcclCommunicator(const Program& program, int rank, Timeline& timeline, GraphRecorder& recorder,
                   const std::string& rendezvous);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() override { close(timeline_.is_idle()); }

  std::int64_t run(const Collective& collective, const std::byte* source,
                   std::byte* destination) override;
  std::int64_t run(const Transfer& transfer, const std::byte* source,
                   std::byte* destination) override;
  std::int64_t run(const UnevenExchange& exchange, const std::byte* source,
                   std::byte* destination) override;

  [[nodiscard]] bool can_be_recorded() const override { return true; }

 private:
  void split(const Program& program);
  void close(bool gracefully) noexcept;
  void exchange_chunks(const Collective& collective, const std::byte* source,
                       std::byte* destination);

  int rank_;
  Timeline& timeline_;
  GraphRecorder& recorder_;
  std::vector<ncclComm_t> owned_;  // the first has all ranks
  std::map<Group, ncclComm_t> groups_;
};

}  // namespace tp_plan::cuda
