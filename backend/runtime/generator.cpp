#include "backend/runtime/generator.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/checkpoint/weight_loading.hpp"
#include "backend/runtime/token_lists.hpp"
#include "core/arithmetic.hpp"
#include "core/random.hpp"

namespace tp_plan {
namespace {

Generation whole_generation(const Program& program) {
  if (!program.generation || program.generation->decode_steps + 1 != program.generation->output_len)
    fail_invariant("only a whole generation can be run");
  return *program.generation;
}

std::int64_t vocabulary_of(const Program& program) {
  const std::vector<InputEntry>& inputs = program.stage_programs[0].inputs;
  return std::ranges::find(inputs, InputKind::Tokens, &InputEntry::kind)->range;
}

std::vector<Prompt> seeded_prompts(std::uint64_t seed, const Generation& generation,
                                   std::int64_t vocabulary) {
  std::vector<Prompt> prompts(generation.batch, Prompt(generation.input_len));
  const std::uint64_t key = named_key(seed, "tokens");
  std::int64_t index = 0;
  for (Prompt& prompt : prompts) {
    for (std::int32_t& id : prompt) id = random_id(key, index++, vocabulary);
  }
  return prompts;
}

std::vector<Prompt> prompts_for(const RunSettings& settings, const Generation& generation,
                                std::int64_t vocabulary) {
  if (!settings.tokens) return seeded_prompts(settings.seed, generation, vocabulary);
  return read_token_lists(*settings.tokens,
                          {.noun = "prompts",
                           .count = {generation.batch, "batch", "--batch"},
                           .length = {generation.input_len, "input length", "--input-len"},
                           .vocabulary = vocabulary});
}

/// Removes the first slice of a tensor, and returns it.
HostTensor take_first(HostTensor& all) {
  const auto end = all.values.begin() + (std::ssize(all.values) / all.shape[0]--);
  HostTensor first{
      {all.shape.begin() + 1, all.shape.end()}, {all.values.begin(), end}, all.holds_ids};
  all.values.erase(all.values.begin(), end);
  return first;
}

void add_later_steps(const StepResult& later, StepResult& total) {
  total.statistics.time_s += later.statistics.time_s;
  for (int rank = 0; rank < length(later.statistics.ranks); ++rank) {
    RankStatistics& sum = total.statistics.ranks[rank];
    const RankStatistics& own = later.statistics.ranks[rank];
    sum.compute_s += own.compute_s;
    sum.communication_s += own.communication_s;
    sum.wait_s += own.wait_s;
    sum.bytes_moved += own.bytes_moved;
  }
  for (int stage = 0; stage < length(later.seconds); ++stage)
    std::ranges::transform(total.seconds[stage], later.seconds[stage], total.seconds[stage].begin(),
                           std::plus<>());
}

}  // namespace

Generator::Generator(Program whole, RunSettings given, const ExecutionContext& execution)
    : Runner(std::move(whole), std::move(given), execution),
      generation_(whole_generation(program())),
      prompts_(prompts_for(settings(), generation_, vocabulary_of(program()))),
      ranks_(program(), execution) {
  ranks_.separately([this](Executor& executor) {
    load_weights(settings().weights, program().mesh, executor);
    load_prompts(executor);
  });
}

int Generator::sequence_in(std::int64_t slot, int rank) const {
  const std::int64_t sequence =
      (std::int64_t{generation_.replicas.coordinate(rank)} * generation_.replica_batch) + slot;
  return slot < generation_.replica_batch && sequence < generation_.batch
             ? static_cast<int>(sequence)
             : -1;
}

/// Prompts are padded at their ends, where causal attention hides the padding from the real tokens.
void Generator::load_prompts(Executor& executor) const {
  const StageProgram& stage_program = executor.stage_program();
  for (const InputEntry& input : stage_program.inputs) {
    const Box box = local_box(input.operand.layout, program().mesh, executor.rank());
    const std::int64_t sequences = box.size() / generation_.input_len;
    for (int copy = 0; copy < stage_program.buffers[input.operand.ref.buffer].copies; ++copy) {
      std::vector<std::int32_t> ids(box.size());
      if (input.kind == InputKind::Positions) std::iota(ids.begin(), ids.end(), 0);
      for (std::int64_t i = 0; input.kind == InputKind::Tokens && i < sequences; ++i) {
        const int sequence = sequence_in((copy * sequences) + i, executor.rank());
        for (int at = 0; sequence >= 0 && at < length(prompts_[sequence]); ++at)
          ids[(at * sequences) + i] = prompts_[sequence][at];
      }
      executor.write(input.operand.ref, copy, std::as_bytes(std::span(ids)));
    }
  }
}

void Generator::reset_lengths(Executor& executor) const {
  const std::optional<Operand>& lengths = executor.stage_program().lengths;
  if (!lengths) fail_invariant("a generation without lengths");
  std::vector<std::int32_t> values;
  for (std::int64_t slot = 0; slot < lengths->layout.shape[0]; ++slot) {
    const int sequence = sequence_in(slot, executor.rank());
    values.insert(values.end(), kLengthFields, sequence < 0 ? 1 : length(prompts_[sequence]));
  }
  executor.write(lengths->ref, 0, std::as_bytes(std::span(values)));
}

/// All ranks of a replica's last stage have its sampled tokens, and the first reports them.
void Generator::gather_sampled_tokens(const Executor& executor, HostTensor& ids,
                                      HostTensor& logits) const {
  const std::optional<Operand>& sampled_tokens = executor.stage_program().sampled_tokens;
  const int rank = executor.rank();
  if (!sampled_tokens || rank % generation_.replicas.stride != 0) return;
  const std::vector<float> values = executor.read(sampled_tokens->ref, 0, 0, DType::Fp32,
                                                  element_count(sampled_tokens->layout.shape));
  const std::int64_t count = generation_.output_len;
  const Shape& shape = sampled_tokens->layout.shape;
  for (std::int64_t depth = 0; depth < shape[0]; ++depth) {
    for (std::int64_t slot = 0; sequence_in(slot, rank) >= 0; ++slot) {
      const std::int64_t row = (depth * generation_.batch) + sequence_in(slot, rank);
      for (std::int64_t i = 0; i < count; ++i) {
        const std::int64_t at = ((((depth * shape[1]) + slot) * count) + i) * kSampleFields;
        ids.values[(row * count) + i] = values[at + kSampledId];
        logits.values[(row * count) + i] = values[at + kSampledLogit];
      }
    }
  }
}

StepResult Generator::run_steps(std::int64_t first, std::int64_t end) {
  return measure(ranks_, steps_, [&](Executor& executor, const auto& has_first_token) {
    const StepContext context{
        .seed = settings().seed,
        .step = steps_,
        .is_timed = settings().is_timed,
        .sampling = settings().sampling,
        .first_sequence = std::int64_t{generation_.replicas.coordinate(executor.rank())} *
                          generation_.replica_batch};
    Executor::Outcome outcome;
    if (first == 0) {
      outcome = executor.run(context, {}, {Pass::Prefill});
      has_first_token();
    }
    const Executor::Outcome later = executor.run(context, {}, {Pass::Decode, first, end});
    outcome.seconds.resize(later.seconds.size());
    for (int i = 0; i < length(later.seconds); ++i) outcome.seconds[i] += later.seconds[i];
    outcome.bytes_moved += later.bytes_moved;
    return outcome;
  });
}

Generator::Picks Generator::gather_picks() {
  const std::int64_t depths =
      program().stage_programs.back().sampled_tokens.value().layout.shape[0];
  HostTensor logits{{depths, generation_.batch, generation_.output_len},
                    std::vector<float>(depths * generation_.batch * generation_.output_len)};
  HostTensor ids{logits.shape, logits.values, /*holds_ids=*/true};
  ranks_.separately([&](Executor& executor) { gather_sampled_tokens(executor, ids, logits); });
  world().add_up(ids.values);
  world().add_up(logits.values);
  if (!std::ranges::all_of(logits.values, [](float logit) { return std::isfinite(logit); }))
    throw RunError("the logits are not finite\n  check the weights; bf16 overflows less than fp16");
  return {std::move(ids), std::move(logits)};
}

bool Generator::cut_at_stop_tokens(const HostTensor& ids, std::int64_t count) {
  bool have_stopped = true;
  generated_.assign(generation_.batch, {});
  for (int sequence = 0; sequence < generation_.batch; ++sequence) {
    Prompt& tokens = generated_[sequence];
    bool has_stopped = false;
    for (std::int64_t i = 0; i < count && !has_stopped; ++i) {
      tokens.push_back(
          static_cast<std::int32_t>(ids.values[(sequence * generation_.output_len) + i]));
      has_stopped = std::ranges::count(settings().stop_tokens, tokens.back()) > 0;
    }
    have_stopped &= has_stopped;
  }
  return have_stopped;
}

StepResult Generator::step(HostTensors* dump) {
  // Each look at the tokens makes the host wait for the devices, and drains a pipeline.
  constexpr std::int64_t kStepsBetweenLooks = 16;
  const std::int64_t stride =
      settings().stop_tokens.empty() ? generation_.decode_steps : kStepsBetweenLooks;
  ++steps_;
  ranks_.separately([this](Executor& executor) { reset_lengths(executor); });
  std::int64_t done = std::min(stride, generation_.decode_steps);
  StepResult result = run_steps(0, done);
  Picks picks = gather_picks();
  while (!cut_at_stop_tokens(picks.ids, done + 1) && done < generation_.decode_steps) {
    const std::int64_t first =
        std::exchange(done, std::min(done + stride, generation_.decode_steps));
    add_later_steps(run_steps(first, done), result);
    picks = gather_picks();
  }
  tokens_made_ = done + 1;
  if (dump == nullptr) return result;
  auto& [ids, logits] = picks;
  for (int sequence = 0; sequence < generation_.batch; ++sequence) {
    const auto row = ids.values.begin() + (sequence * generation_.output_len);
    std::fill(row + length(generated_[sequence]), row + generation_.output_len,
              static_cast<float>(generated_[sequence].back()));
  }
  *dump = {{kSampledTokensTensor, take_first(ids)}, {kSampledLogitsTensor, take_first(logits)}};
  if (ids.shape[0] > 0) dump->insert({{kDraftTokensTensor, ids}, {kDraftLogitsTensor, logits}});
  return result;
}

}  // namespace tp_plan
