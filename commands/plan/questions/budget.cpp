#include "commands/plan/questions/budget.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>

#include "planner/sample_lengths.hpp"

namespace tp_plan {

double read_token_count(const std::string& text) {
  constexpr double kMostTokens = 1e18;
  const std::map<std::string, double> scales = {{"", 1},    {"k", 1e3}, {"m", 1e6},
                                                {"b", 1e9}, {"g", 1e9}, {"t", 1e12}};
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  const auto scale = scales.find(folded(std::string_view(rest, end)));
  if (error == std::errc() && scale != scales.end()) {
    const double tokens = std::round(number * scale->second);
    if (tokens >= 1 && tokens <= kMostTokens) return tokens;
  }
  throw InputError(fmt::format("--token-budget: cannot be '{}'", text),
                   "give a count from 1 to 1e18, such as 15T, 300B, 50M or 2e12");
}

Bill bill_for(const Budget& budget, const Candidate& candidate) {
  constexpr double kSecondsInAnHour = 3600;
  constexpr double kHoursInADay = 24;
  const double steps = std::ceil(budget.tokens / real_tokens(candidate.plan.workload));
  const double hours = steps * candidate.prediction.step_time_s / kSecondsInAnHour;
  Bill bill{std::llround(steps), hours / kHoursInADay, hours * candidate.plan.cluster.devices};
  if (budget.price) bill.cost = *budget.price * bill.device_hours;
  return bill;
}

}  // namespace tp_plan
