#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/portable/kernels.hpp"

// The CPU as a device of backend/portable/device.hpp. Its operands have been widened to fp32.

namespace tp_plan::cpu {
namespace {

using portable::MatrixBatch;
using portable::Memory;

class HostOperand {
 public:
  explicit HostOperand(const Memory& memory) : data_(memory.data), adds_(memory.accumulate) {}

  [[nodiscard]] float* values() const { return reinterpret_cast<float*>(data_); }
  float operator[](std::int64_t index) const { return values()[index]; }
  [[nodiscard]] std::int32_t id(std::int64_t index) const {
    return reinterpret_cast<const std::int32_t*>(data_)[index];
  }
  void put(std::int64_t index, float value) const {
    values()[index] = adds_ ? values()[index] + value : value;
  }
  void put_id(std::int64_t index, std::int32_t id) const {
    reinterpret_cast<std::int32_t*>(data_)[index] = id;
  }

 private:
  std::byte* data_;
  bool adds_;
};

struct OneThread {
  [[nodiscard]] HostOperand in(int index) const { return HostOperand(inputs[index]); }
  [[nodiscard]] HostOperand out(int index) const { return HostOperand(outputs[index]); }
  [[nodiscard]] float* floats(int index, std::int64_t first, std::int64_t) const {
    return out(index).values() + first;
  }

  template <class Visit>
  void each(std::int64_t count, const Visit& visit) const {
    for (std::int64_t i = 0; i < count; ++i) visit(i);
  }
  template <class Visit>
  void finish(std::int64_t count, const Visit& visit) const {
    each(count, visit);
  }
  template <class Term>
  [[nodiscard]] float sum(std::int64_t count, const Term& term) const {
    double result = 0;
    for (std::int64_t i = 0; i < count; ++i) result += term(i);
    return static_cast<float>(result);
  }
  template <class Term>
  [[nodiscard]] float max(std::int64_t count, const Term& term) const {
    float most = -INFINITY;
    for (std::int64_t i = 0; i < count; ++i) most = std::max(most, term(i));
    return most;
  }

  std::vector<Memory> inputs;
  std::vector<Memory> outputs;
};

struct PortableCpu {
  [[nodiscard]] static Memory memory(const Shard& shard) {
    return {shard.data, shard.box.size(), DType::Fp32, shard.accumulate};
  }

  template <class Work>
  void run(const Work& work, std::int64_t items, std::int64_t width, std::vector<Memory> inputs,
           std::vector<Memory> outputs) const {
    OneThread team{std::move(inputs), std::move(outputs)};
    team.inputs.resize(
        portable::kMostOperands);  // a kernel may name an input that it does not read
    pool.for_each(items, width, [&](std::int64_t item) { work(team, item); });
  }

  void gemm(const MatmulSize& size, float scale, const MatrixBatch& a, const MatrixBatch& b,
            const MatrixBatch& c) const {
    pool.for_each(size.batch, size.n * size.k, [&](std::int64_t item) {
      const auto own = [&](const MatrixBatch& all) {
        return Matrix{HostOperand(all.memory).values() + (item * all.item_stride), all.row_stride,
                      all.transposed};
      };
      cpu::gemm({size.m, size.n, size.k}, scale, own(a), own(b), own(c), c.memory.accumulate);
    });
  }

  ThreadPool& pool;
};

}  // namespace

void portable_kernel(const KernelCall& call, ThreadPool& pool) {
  portable::compute(PortableCpu{pool}, call);
}

}  // namespace tp_plan::cpu
