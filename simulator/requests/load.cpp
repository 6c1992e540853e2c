#include "simulator/requests/load.hpp"

#include <algorithm>
#include <cmath>

namespace tp_plan {
namespace {

std::int64_t longest(std::int64_t mean, double spread) {
  return std::llround(static_cast<double>(mean) * (1 + spread));
}

}  // namespace

std::int64_t Load::longest_prompt() const {
  if (!trace) return longest(input_len, length_spread);
  return std::ranges::max(*trace, {}, &ServedRequest::input_len).input_len;
}

std::int64_t Load::longest_request() const {
  if (!trace) return longest_prompt() + longest(output_len, length_spread);
  std::int64_t most = 0;
  for (const ServedRequest& request : *trace)
    most = std::max(most, request.input_len + request.output_len);
  return most;
}

double Speculation::tokens_per_step() const {
  double tokens = 1;
  for (int draft = 1; draft <= draft_tokens; ++draft) tokens += std::pow(acceptance, draft);
  return tokens;
}

}  // namespace tp_plan
