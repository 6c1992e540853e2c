#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/common/plans.hpp"
#include "commands/verify/verification.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

class VerifyCommand final : public Command {
 public:
  OptionTable options() override {
    return {plan_argument(plan_), backend_option(backend_), compute_dtype_option(dtype_),
            timeout_option()};
  }

  [[nodiscard]] bool uses_ranks() const override { return true; }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const JsonNode document = plan_.json();
    if (!is_serving_plan(document)) return verified(read_plan(document), environment);
    const ServingPlan plan = read_serving_plan(document);
    environment.reporter.note(
        "this checks how each server is sharded; the engine's scheduler, and any transfer of a "
        "cache, are not run");
    if (!plan.prefill) return verified(plan.decode.server, environment);
    const Answer prefill = verified(plan.prefill->server, environment);
    const Answer decode = verified(plan.decode.server, environment);
    Json both = *decode.document;
    both["passed"] = prefill.is_yes && decode.is_yes;
    for (const auto& [name, error] : prefill.document->at("errors").items())
      both["errors"]["prefill pool: " + name] = error;
    return answer(both, "The prefill pool\n" + prefill.text + "\nThe decoding pool\n" + decode.text,
                  prefill.is_yes && decode.is_yes);
  }

 private:
  [[nodiscard]] Answer verified(Plan plan, const Environment& environment) const {
    plan = for_native(std::move(plan), environment.reporter);
    const VerifiedPlan verified = verify_plan(
        plan, dtype_.value_or(DType::Fp32),
        choose_context(backend_, DeviceKind::Cpu, environment.world), environment.reporter);
    return answer(verification_document(verified.verification), verification_text(plan, verified),
                  verified.verification.passed());
  }

  Input plan_;
  std::optional<std::string> backend_;
  std::optional<DType> dtype_;
};

}  // namespace

CommandInfo verify_command() {
  return command_info<VerifyCommand>("verify", "Hold a plan's numbers against the unsharded model",
                                     {"plan.json"});
}

}  // namespace tp_plan
