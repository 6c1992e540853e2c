#include "models/ops/rotation.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numbers>

namespace tp_plan {
namespace {

double blended(double frequency, const RotaryScaling& scaling) {
  const double turns = scaling.original_length * frequency / (2 * std::numbers::pi);
  if (turns <= scaling.low_frequency_factor) return frequency / scaling.factor;
  if (turns >= scaling.high_frequency_factor) return frequency;
  return std::lerp(frequency / scaling.factor, frequency,
                   (turns - scaling.low_frequency_factor) /
                       (scaling.high_frequency_factor - scaling.low_frequency_factor));
}

RotaryScaling read_scaling(const JsonNode& node, std::int64_t pairs) {
  node.refuse_slips({"original_length", "divisors"});
  RotaryScaling scaling;
  if (node.has("original_length") || node.has("long_divisors") || node.has("dynamic"))
    scaling.original_length = node["original_length"].number(1, 1e12);
  if (node.has("divisors")) {
    node.allow_keys({"divisors", "long_divisors", "original_length"});
    scaling.divisors = read_divisors(node["divisors"], pairs);
    if (const auto longer = node.find("long_divisors"))
      scaling.long_divisors = read_divisors(*longer, pairs);
    return scaling;
  }
  node.allow_keys(
      {"factor", "original_length", "low_frequency_factor", "high_frequency_factor", "dynamic"});
  scaling.factor = node["factor"].number(1e-3, 1e6);
  if (const auto dynamic = node.find("dynamic")) scaling.dynamic = dynamic->boolean();
  if (scaling.original_length > 0 && !scaling.dynamic) {
    scaling.low_frequency_factor = node["low_frequency_factor"].number(1e-3, 1e6);
    scaling.high_frequency_factor =
        node["high_frequency_factor"].number(scaling.low_frequency_factor, 1e6);
  }
  return scaling;
}

}  // namespace

std::vector<double> Rotation::frequencies(std::int64_t head_size, std::int64_t seq_len) const {
  const std::int64_t count = (features > 0 ? features : head_size) / 2;
  const auto pairs = static_cast<double>(count);
  const bool is_long = static_cast<double>(seq_len) > scaling.original_length;
  const std::vector<double>& divisors =
      is_long && !scaling.long_divisors.empty() ? scaling.long_divisors : scaling.divisors;
  double base = theta;
  if (scaling.dynamic && is_long && count > 1) {
    const double stretch = static_cast<double>(seq_len) / scaling.original_length;
    base *= std::pow(1 + (scaling.factor * (stretch - 1)), pairs / (pairs - 1));
  }
  std::vector<double> all(count);
  const double ratio = std::pow(base, -1 / pairs);
  double frequency = 1;
  for (std::int64_t pair = 0; pair < count; ++pair) {
    all[pair] = frequency;
    frequency *= ratio;
    if (!divisors.empty()) {
      all[pair] /= divisors[pair];
    } else if (!scaling.dynamic) {
      all[pair] = blended(all[pair], scaling);
    }
    if (turning_pairs > 0 && pair >= turning_pairs) all[pair] = 0;
    if (inverse) all[pair] = -all[pair];
  }
  return all;
}

std::vector<double> read_divisors(const JsonNode& node, std::int64_t pairs) {
  std::vector<double> divisors;
  for (const JsonNode& item : node.items()) divisors.push_back(item.number(1e-3, 1e6));
  if (std::ssize(divisors) != pairs)
    node.fail(fmt::format("has {} entries", divisors.size()),
              fmt::format("give one for each of the {} pairs that turn", pairs));
  return divisors;
}

Rotation read_rotation(const JsonNode& op, std::int64_t head_size) {
  Rotation rotation;
  if (const auto features = op.find("features")) {
    rotation.features = features->integer(2, head_size);
    if (rotation.features % 2 != 0) features->fail("is odd", "features turn in pairs");
  }
  if (const auto theta = op.find("theta")) rotation.theta = theta->number(1, 1e15);
  if (const auto from_end = op.find("from_end")) rotation.from_end = from_end->boolean();
  if (const auto interleaved = op.find("interleaved"))
    rotation.interleaved = interleaved->boolean();
  if (const auto amplitude = op.find("amplitude"))
    rotation.amplitude = amplitude->number(1e-3, 1e3);
  if (const auto inverse = op.find("inverse")) rotation.inverse = inverse->boolean();
  if (const auto offset = op.find("offset"))
    rotation.offset = static_cast<std::int32_t>(offset->integer(-(1 << 20), 1 << 20));
  if (const auto pairs = op.find("turning_pairs"))
    rotation.turning_pairs = pairs->integer(1, head_size / 2);
  if (const auto scaling = op.find("scaling"))
    rotation.scaling =
        read_scaling(*scaling, (rotation.features > 0 ? rotation.features : head_size) / 2);
  return rotation;
}

}  // namespace tp_plan
