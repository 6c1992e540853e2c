#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/span.hpp"
#include "backend/runtime/kernel_call.hpp"
#include "backend/runtime/token_places.hpp"

namespace tp_plan::cuda {

/// Values whose type is known at run time.
template <class Byte>
struct Typed : Span<Byte> {
  DType dtype = DType::Fp32;

  [[nodiscard]] __host__ __device__ std::int64_t elements() const {
    return this->size / bytes_per_element(dtype);
  }
  template <class T>
  [[nodiscard]] __host__ __device__ Span<T> as() const {
    return {reinterpret_cast<T*>(this->data), this->size / std::int64_t{sizeof(T)}};
  }
};

using Input = Typed<const std::byte>;

/// Kernels are compiled for each input type. The output type is chosen at run time, by a uniform
/// branch after the arithmetic.
struct Output : Typed<std::byte> {
  bool accumulate = false;
};

inline Input input(const Shard& shard) {
  return {{shard.data, spanned_bytes(shard)}, shard.dtype()};
}
inline Input input(const Output& written) { return {written.read_only(), written.dtype}; }

inline Output output(const Shard& shard) {
  return {{{shard.data, spanned_bytes(shard)}, shard.dtype()}, shard.accumulate};
}
inline Output output(Span<float> values) {
  return {{{reinterpret_cast<std::byte*>(values.data), values.size * 4}, DType::Fp32}};
}

// An operand that the call lacks is empty.
inline Input input(const KernelCall& call, std::size_t index) {
  return index < call.inputs.size() ? input(call.inputs[index]) : Input{{}, call.inputs[0].dtype()};
}
inline Output output(const KernelCall& call, std::size_t index) {
  return index < call.outputs.size() ? output(call.outputs[index]) : Output{};
}

/// The elements from `first` on.
template <class Operand>
Operand from_element(Operand operand, std::int64_t first) {
  const std::int64_t skipped = first * bytes_per_element(operand.dtype);
  operand.data += skipped;
  operand.size -= skipped;
  return operand;
}

template <class Operand>
Operand first_elements(Operand operand, std::int64_t count) {
  operand.size = count * bytes_per_element(operand.dtype);
  return operand;
}

}  // namespace tp_plan::cuda
