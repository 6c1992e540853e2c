#include "commands/simulate/batches.hpp"

#include <nlohmann/json.hpp>

#include "commands/common/candidate_json.hpp"
#include "core/error.hpp"
#include "planner/serving/serving_prediction.hpp"

namespace tp_plan {
namespace {

Json cache_json(const BlockPool& cache) {
  return {{"blocks", cache.blocks}, {"groups", list_of(cache.groups, [](const CacheGroup& group) {
                                       return Json{{"page_tokens", group.page_tokens},
                                                   {"blocks", group.blocks},
                                                   {"most_pages", group.most_pages}};
                                     })}};
}

Json rules_json(const SchedulerRules& rules) {
  return {{"max_batched_tokens", rules.batched_tokens},
          {"max_sequences", rules.sequences},
          {"mixes", rules.mixes},
          {"reserved_share", rules.reserved_share},
          {"looks_ahead", rules.looks_ahead}};
}

Json request_json(const RequestRecord& record) {
  return {{"arrival_s", record.request.arrival_s},   {"input_len", record.request.input_len},
          {"output_len", record.request.output_len}, {"reached_s", record.reached_s},
          {"first_token_s", record.first_token_s},   {"finished_s", record.finished_s}};
}

Json chunk_json(const PromptChunk& chunk) {
  return {{"request", chunk.request}, {"cached", chunk.cached}, {"tokens", chunk.tokens}};
}

Json iteration_json(const IterationRecord& record) {
  return {{"pool", record.of_prefill_pool ? "prefill" : "decode"},
          {"server", record.server},
          {"rank", record.rank},
          {"formed_s", record.formed_s},
          {"start_s", record.start_s},
          {"end_s", record.end_s},
          {"steps", record.steps},
          {"decoding", record.decoding},
          {"chunks", list_of(record.chunks, chunk_json)},
          {"preempted", record.preempted},
          {"free_blocks", record.free_blocks}};
}

}  // namespace

Json batches_json(const ServingPlan& plan) {
  ServingLog log;
  const ServingPrediction prediction = predict_serving(plan, &log);
  if (!prediction.fits)
    throw InputError("--batches: the plan does not fit, so it forms none", "plan again");
  return {{"cache", cache_json(prediction.memory.cache)},
          {"rules", rules_json(scheduler_rules(plan.decode.server.target, plan.decode.limits))},
          {"requests", list_of(log.requests, request_json)},
          {"iterations", list_of(log.iterations, iteration_json)}};
}

}  // namespace tp_plan
