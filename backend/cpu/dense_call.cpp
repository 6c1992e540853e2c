#include "backend/cpu/dense_call.hpp"

#include <algorithm>
#include <cstring>

#include "backend/runtime/token_places.hpp"

namespace tp_plan::cpu {
namespace {

bool has_token_stride(const Shard& shard) { return shard.layout->token_stride > 0; }

void copy_tokens(const Shard& from, const Shard& to) {
  const TokenPlaces source(from);
  const TokenPlaces destination(to);
  const std::int64_t element = bytes_per_element(from.dtype());
  for (std::int64_t first = 0; first < from.box.size(); first += source.width)
    std::memcpy(to.data + (destination(first) * element), from.data + (source(first) * element),
                source.width * element);
}

}  // namespace

bool DenseCall::is_needed(const KernelCall& call) {
  return std::ranges::any_of(call.inputs, has_token_stride) ||
         std::ranges::any_of(call.outputs, has_token_stride);
}

DenseCall::DenseCall(const KernelCall& strided) : strided_(strided), dense_(strided) {
  copies_.reserve(dense_.inputs.size() + dense_.outputs.size());  // shards point into it
  for (std::vector<Shard>* shards : {&dense_.inputs, &dense_.outputs}) {
    for (Shard& shard : *shards) {
      if (!has_token_stride(shard)) continue;
      Copy& copy = copies_.emplace_back(Copy{*shard.layout, std::vector<std::byte>(shard.bytes())});
      copy.layout.token_stride = 0;
      const Shard dense{copy.values.data(), &copy.layout, shard.box, shard.accumulate};
      copy_tokens(shard, dense);
      shard = dense;
    }
  }
}

void DenseCall::write_back() const {
  for (std::size_t i = 0; i < strided_.outputs.size(); ++i) {
    if (has_token_stride(strided_.outputs[i])) copy_tokens(dense_.outputs[i], strided_.outputs[i]);
  }
}

}  // namespace tp_plan::cpu
