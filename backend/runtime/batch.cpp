#include "backend/runtime/batch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/runtime/token_lists.hpp"
#include "core/precision.hpp"
#include "core/random.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kMostExactId = 1 << 24;  // as ids are read through fp32

void check_given(const InputEntry& input, int micro_batches, const Checkpoint& file) {
  const auto found = file.tensors().find(input.name);
  if (found == file.tensors().end())
    throw InputError(
        fmt::format("{}: {}: is missing", file.source(), input.name),
        "give a tensor for each input of the graph; a trace's save_inputs writes them");
  const StoredTensor& tensor = found->second;
  Shape shape = input.operand.layout.shape;
  if (const int batch = input.batch_dim; batch >= 0)
    shape = Shape{shape[batch] * micro_batches} + shape.slice(0, batch) +
            shape.slice(batch + 1, shape.size());
  if (!std::ranges::equal(tensor.shape, shape))
    tensor.entry["shape"].fail(fmt::format("is [{}], but the plan needs [{}]",
                                           fmt::join(tensor.shape, ", "), fmt::join(shape, ", ")),
                               "plan with the --global-batch and --seq-len of these inputs");
  tensor.check_readable(true);
  const bool is_label = input.kind == InputKind::NextTokens || input.is_label;
  std::vector<float> values(element_count(shape));
  tensor.read(0, 1, values);
  for (const float value : values) {
    if (std::isnan(value)) tensor.entry.fail("holds NaN", "mend the data");
    if (input.kind != InputKind::Features &&
        (value != std::floor(value) ||
         value >= static_cast<float>(std::min<std::int64_t>(input.range, kMostExactId)) ||
         (value < 0 && !is_label)))
      tensor.entry.fail(fmt::format("holds {}", value),
                        fmt::format("ids are whole numbers from 0 to {}",
                                    std::min<std::int64_t>(input.range, kMostExactId) - 1));
  }
}

}  // namespace

GlobalIndexing global_indexing(const Shape& shape, int batch_dim, int micro_batch) {
  if (batch_dim < 0) return {0, dense_strides(shape)};
  Shape sample = shape;
  sample[batch_dim] = 1;
  GlobalIndexing indexing{micro_batch * element_count(shape), dense_strides(sample)};
  indexing.strides[batch_dim] = element_count(sample);
  return indexing;
}

Zigzag zigzag_of(const Shape& shape, int batch_dim, int seq_dim, int ranks) {
  if (seq_dim < 0) return {};
  return {ranks, shape[seq_dim], global_indexing(shape, batch_dim, 0).strides[seq_dim]};
}

TokenInput::TokenInput(const Program& program) {
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const InputEntry& input : stage_program.inputs) {
      if (input.kind != InputKind::Tokens && input.kind != InputKind::NextTokens) continue;
      vocabulary = vocabulary == 0 ? input.range : std::min(vocabulary, input.range);
      seq_len = input.operand.layout.shape[input.seq_dim];
      samples = input.operand.layout.shape[input.batch_dim] * program.micro_batches;
      predicts_next |= input.kind == InputKind::NextTokens;
    }
  }
}

Batch::Batch(const Program& program, std::uint64_t seed, const std::optional<JsonNode>& tokens,
             std::shared_ptr<const Checkpoint> inputs)
    : seed_(seed),
      zigzag_ranks_(program.attention_ring.size),
      input_(program),
      inputs_(std::move(inputs)) {
  if (tokens) read_tokens(*tokens);
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const InputEntry& input : stage_program.inputs) {
      if (inputs_ && input.kind != InputKind::Positions)
        check_given(input, program.micro_batches, *inputs_);
    }
  }
}

Batch::Batch(const Program& program, std::uint64_t seed, const Dataset& data, std::int64_t first,
             std::int64_t end)
    : seed_(seed),
      zigzag_ranks_(program.attention_ring.size),
      input_(program),
      data_(&data),
      first_(first),
      end_(end),
      sequences_(input_.samples) {}

void Batch::read_tokens(const JsonNode& tokens) {
  if (input_.samples == 0)
    tokens.fail("cannot be used, as the model has no input of tokens", "leave out --tokens");
  bool has_label = false;
  // The extra token is the last position's label.
  for (auto& ids :
       read_token_lists(tokens, {.noun = "sequences",
                                 .count = {input_.samples, "global batch", "--global-batch"},
                                 .length = {input_.seq_len, "sequence length", "--seq-len"},
                                 .vocabulary = input_.vocabulary,
                                 .spare_tokens = 1})) {
    has_label |= ids.size() > 1;
    sequences_.emplace_back(TokenSequence{std::move(ids)});
  }
  if (input_.predicts_next && !has_label)
    tokens.fail("has no token with a successor", "give a sequence of two or more");
}

bool Batch::is_padded() const {
  return std::ranges::any_of(sequences_, [&](const std::optional<TokenSequence>& sequence) {
    return sequence && std::ssize(sequence->ids) < input_.seq_len;
  });
}

std::int32_t Batch::token(std::int64_t sample, std::int64_t position, bool is_label) {
  if (sequences_.empty()) {
    if (position >= input_.seq_len) return kNoLabel;
    return random_id(named_key(seed_, "tokens"), (sample * input_.seq_len) + position,
                     input_.vocabulary);
  }
  std::optional<TokenSequence>& sequence = sequences_[sample];
  if (!sequence)
    sequence = first_ + sample < end_ ? data_->sample(first_ + sample) : TokenSequence{};
  if (position >= std::ssize(sequence->ids)) return kNoLabel;
  return is_label ? sequence->label(position) : sequence->ids[position];
}

std::vector<std::byte> Batch::shard(const InputEntry& input, int micro_batch, const Box& box) {
  const std::uint64_t key = named_key(seed_, input.name);
  const std::int64_t seq_len = input_.seq_len;
  const auto id = [&](std::int64_t index) -> std::int32_t {
    switch (input.kind) {
      case InputKind::Tokens:
        return std::max(0, token(index / seq_len, (index % seq_len) + input.ahead, false));
      case InputKind::NextTokens:
        return token(index / seq_len, (index % seq_len) + 1 + input.ahead, true);
      case InputKind::Labels: return random_id(key, index, input.range);
      case InputKind::Positions: return static_cast<std::int32_t>(index);
      case InputKind::Features: break;
    }
    fail_invariant("an input without ids");
  };
  const GlobalIndexing indexing =
      global_indexing(input.operand.layout.shape, input.batch_dim, micro_batch);
  const Zigzag order =
      zigzag_of(input.operand.layout.shape, input.batch_dim, input.seq_dim, zigzag_ranks_);
  const StoredTensor* const given =
      inputs_ && input.kind != InputKind::Positions ? &inputs_->tensors().at(input.name) : nullptr;
  const DType dtype = input.operand.layout.dtype;
  std::vector<std::byte> bytes(box.size() * bytes_per_element(dtype));
  std::byte* next = bytes.data();
  for_each_row(box, [&](const Shape& index, std::int64_t count) {
    const std::int64_t first = indexing.offset + dot(index, indexing.strides);
    for (std::int64_t i = 0; i < count; ++i, next += bytes_per_element(dtype)) {
      const std::int64_t element = order(first + (i * indexing.strides.back()));
      std::array value = {0.0F};
      if (given != nullptr) given->read(element, 1, value);
      if (input.kind == InputKind::Features) {
        narrow(dtype, given != nullptr ? value : std::array{random_normal(key, element)}, next);
      } else {
        // A negative label, such as PyTorch's -100, is none.
        *reinterpret_cast<std::int32_t*>(next) =
            given != nullptr ? static_cast<std::int32_t>(std::max<float>(kNoLabel, value[0]))
                             : id(element);
      }
    }
  });
  return bytes;
}

}  // namespace tp_plan
