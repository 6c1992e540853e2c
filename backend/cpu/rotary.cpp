#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/cpu/kernels.hpp"

namespace tp_plan::cpu {
namespace {

/// The cosines and sines of one position's rotation angles.
class Angles {
 public:
  explicit Angles(const RotaryOptions& options)
      : options_(options), cosines_(options.frequencies.size()), sines_(cosines_) {}

  void move_to(std::int32_t position) {
    for (std::size_t pair = 0; pair < cosines_.size(); ++pair) {
      const float angle =
          static_cast<float>(position + options_.offset) * options_.frequencies[pair];
      cosines_[pair] = options_.amplitude * std::cos(angle);
      sines_[pair] = options_.amplitude * std::sin(angle);
    }
  }

  void turn_head(const float* x, float* out, std::int64_t size, bool accumulate) const {
    const std::int64_t pairs = std::ssize(cosines_);
    const std::int64_t end = options_.first_feature + (2 * pairs);
    if (2 * pairs < size) {
      store(out, options_.first_feature, accumulate, [=](std::int64_t i) { return x[i]; });
      store(out + end, size - end, accumulate, [=](std::int64_t i) { return x[end + i]; });
    }
    const float* const cosines = cosines_.data();
    const float* const sines = sines_.data();
    x += options_.first_feature;
    out += options_.first_feature;
    if (options_.interleaved) {
      store(out, 2 * pairs, accumulate, [=](std::int64_t i) {
        return (x[i] * cosines[i / 2]) + ((i % 2 == 0 ? -x[i + 1] : x[i - 1]) * sines[i / 2]);
      });
      return;
    }
    store(out, pairs, accumulate,
          [=](std::int64_t i) { return (x[i] * cosines[i]) - (x[pairs + i] * sines[i]); });
    store(out + pairs, pairs, accumulate,
          [=](std::int64_t i) { return (x[pairs + i] * cosines[i]) + (x[i] * sines[i]); });
  }

 private:
  const RotaryOptions& options_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
};

}  // namespace

void rotary(const KernelCall& call) {
  const auto& options = options_of<RotaryOptions>(call);
  const Shard& out = call.outputs[0];
  const Shape& extent = out.box.extent;
  const Shape strides = dense_strides(extent);
  Angles angles(options);
  // A GPU's Program rotates in place, but `turn_head` reads features after it has written others.
  std::vector<float> copy(call.inputs[0].data == out.data ? extent.back() : 0);
  const auto head_at = [&](std::int64_t at) -> const float* {
    if (copy.empty()) return floats(call.inputs[0]) + at;
    std::copy_n(floats(out) + at, copy.size(), copy.begin());
    return copy.data();
  };
  for (std::int64_t position = 0; position < extent[options.seq_dim]; ++position) {
    angles.move_to(ids(call.inputs[1])[position]);
    for (std::int64_t sample = 0; sample < extent[1 - options.seq_dim]; ++sample) {
      const std::int64_t token =
          (position * strides[options.seq_dim]) + (sample * strides[1 - options.seq_dim]);
      for (std::int64_t at = token; at < token + strides[1]; at += extent.back())
        angles.turn_head(head_at(at), floats(out) + at, extent.back(), out.accumulate);
    }
  }
}

}  // namespace tp_plan::cpu
