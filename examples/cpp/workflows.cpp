// Plans a model for a cluster, proves the plan, and saves it: example-workflows PLAN.json

#include <iostream>
#include <tp_plan/workflows.hpp>

int main(int argc, char** argv) try {
  const tp_plan::Result plan =
      tp_plan::plan("llama-3-8b", "h100:8", {{"seq_len", 8192}, {"global_batch", 64}, {"tp", 2}});
  std::cout << plan.text << '\n';
  if (!plan.ok) return 1;

  const tp_plan::Result proof = tp_plan::verify(plan);
  std::cout << proof.text;
  if (argc > 1) plan.save(argv[1]);
  return proof.ok ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
