#include "calibration/readers/logged_job.hpp"

#include <fmt/format.h>

#include <utility>

#include "core/error.hpp"
#include "core/units.hpp"

namespace tp_plan {

JobValue JobValue::exactly(double number) {
  return {fmt::format("{:.0f}", number), true, number, number};
}

JobValue JobValue::about(double number, double least, double most) {
  constexpr double kLargestInFull = 1e7;
  const std::string text = number < kLargestInFull ? fmt::format("{:.0f}", number)
                                                   : replace_all(format_count(number), " ", "");
  return {text, true, least, most};
}

bool JobValue::agrees_with(const JobValue& other) const {
  return is_number ? least <= other.most && other.least <= most : text == other.text;
}

void state_fact(const std::string& path, JobFact fact, JobValue value, JobFacts& facts) {
  if (const auto known = facts.find(fact);
      known != facts.end() && !known->second.agrees_with(value))
    throw InputError(fmt::format("{}: holds two different jobs: {} is {} in one, and {} in another",
                                 path, name_of(fact), known->second.text, value.text),
                     "save each job's output in a file of its own");
  facts.emplace(fact, std::move(value));
}

}  // namespace tp_plan
