#include "backend/cuda/kernels/cache_runs.cuh"
#include "backend/cuda/kernels/fragments.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/scores.hpp"
#include "backend/kernel_math/slots.hpp"
#include "program/attention.hpp"

// Attention of one token to its KV cache, in the splits of program/attention.hpp. Each block gives
// the attention to its own keys, and a second kernel merges those.

namespace tp_plan::cuda {
namespace {

constexpr int kSide = CacheSplits::kPanel;
constexpr int kSplitWarps = kSide / kFragment;
constexpr int kSplitThreads = kSplitWarps * kWarp;
constexpr int kLongestSplit = CacheSplits::kMostKeys;
static_assert(CacheSplits::kHeads == kFragment);

struct CachedProblem {
  AttentionSize size;
  ScoreRules rules;
  AttentionOrigin origin;
  Slots slots;
  TokenPlaces query_places;
  float scale;
  int value_stride;  // the values may be the first features of longer rows
  int split_keys;
  int splits;

  /// Like all log-sum-exps on a GPU, the final ones are stored head by head.
  [[nodiscard]] __device__ std::int64_t log_sum_of(std::int64_t row) const {
    const std::int64_t heads = size.kv_heads * size.group;
    return (row % heads * size.batch) + (row / heads);
  }
};

/// One block's work: some query heads of one KV head, and a split of its keys.
///
/// The cache passes through shared memory in square panels, first the keys and then the values.
/// Each thread loads its part of the next panel while the block multiplies by the present one.
template <class T, class Entry>
class SplitAttention {
 public:
  __device__ __forceinline__ SplitAttention(const CachedProblem& problem, Span<const T> queries,
                                            Span<const Entry> keys, Span<const Entry> values,
                                            Span<const std::int32_t> lengths)
      : problem_(problem), queries_(queries), keys_(keys), values_(values) {
    const AttentionSize& size = problem.size;
    const auto group = static_cast<int>(size.group);
    const int teams = (group + kFragment - 1) / kFragment;
    const auto block = static_cast<int>(blockIdx.x);
    first_member_ = block % teams * kFragment;
    members_ = group - first_member_ < kFragment ? group - first_member_ : kFragment;
    split_ = block / teams % problem.splits;
    item_ = block / teams / problem.splits;
    query_ = lengths[problem.slots.length_at(item_ / size.kv_heads, kCachedLength)] - 1;
    const int cached = std::min(query_ + 1, static_cast<int>(size.seq));
    count_ = std::max(0, std::min(cached - first_key(), problem.split_keys));
    own_query_ = problem.query_places(row_of(own_row()) * size.head_size);
  }

  /// Each row of the results has a part for each split.
  __device__ __forceinline__ void attend(const Output& out, Span<float> log_sums) {
    __shared__ Shared shared;
    fetch_keys(0, 0);
    for (int key = 0; key < count_; key += kSide) score(shared, key);
    __syncthreads();
    for (int member = warp(); member < members_; member += kSplitWarps)
      weigh(shared, member, log_sums);
    for (int feature = 0; feature < problem_.size.value_size; feature += kSide)
      average(shared, feature, out);
  }

 private:
  static constexpr int kRunsAcross = kSide / kRun;
  static constexpr int kRowsAtOnce = kSplitThreads / kRunsAcross;
  using Loaded = decltype(load(Span<const Entry>{}, 0, 0));

  struct Shared {
    Panel<T, kSide, kSide> cache;
    union {
      Panel<T, kFragment, kSide> queries;
      Panel<float, kFragment, kSide> results;
    };
    // Each row of weights lies where its scores were.
    union {
      Panel<float, kFragment, kLongestSplit> scores;
      Panel<T, kFragment, kLongestSplit * sizeof(float) / sizeof(T)> weights;
    };
  };

  __device__ __forceinline__ static int own_row() {
    return static_cast<int>(threadIdx.x) / kRunsAcross;
  }
  __device__ __forceinline__ static int own_column() {
    return static_cast<int>(threadIdx.x) % kRunsAcross * kRun;
  }
  [[nodiscard]] __device__ __forceinline__ int first_key() const {
    return split_ * problem_.split_keys;
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t row_of(int member) const {
    return (item_ * problem_.size.group) + first_member_ + member;
  }

  template <class Into>
  __device__ __forceinline__ static void put_run(Into& panel, int row, const Run<T>& run) {
    auto* const into = reinterpret_cast<uint4*>(panel.at(row, own_column()));
#pragma unroll
    for (int i = 0; i < Run<T>::kAccesses; ++i)
      into[i] = {run.words[4 * i], run.words[(4 * i) + 1], run.words[(4 * i) + 2],
                 run.words[(4 * i) + 3]};
  }

  /// Entries past the sequence's end may hold anything, so zeros take their place.
  __device__ __forceinline__ void fetch(Span<const Entry> cache, std::int64_t stride,
                                        std::int64_t width, int key, int feature) {
    const AttentionSize& size = problem_.size;
    const std::int64_t first =
        (((problem_.slots.first * size.kv_heads) + item_) * size.seq) + first_key();
    const int column = feature + own_column();
#pragma unroll
    for (int pass = 0; pass < kSide / kRowsAtOnce; ++pass) {
      const int row = key + (pass * kRowsAtOnce) + own_row();
      next_[pass] = row < count_ && column < width
                        ? load(cache, ((first + row) * stride) + column, run_length(width - column))
                        : Loaded{};
    }
  }

  __device__ __forceinline__ void fetch_keys(int key, int feature) {
    const std::int64_t width = problem_.size.head_size;
    const int column = feature + own_column();
    fetch(keys_, width, width, key, feature);
    next_query_ = own_row() < members_ && column < width
                      ? load(queries_, own_query_ + column, run_length(width - column))
                      : Run<T>{};
  }

  __device__ __forceinline__ void fetch_values(int key, int feature) {
    fetch(values_, problem_.value_stride, problem_.size.value_size, key, feature);
  }

  __device__ __forceinline__ void put_next(Shared& shared) const {
#pragma unroll
    for (int pass = 0; pass < kSide / kRowsAtOnce; ++pass)
      put_run(shared.cache, (pass * kRowsAtOnce) + own_row(), in_type<T>(next_[pass]));
  }

  /// Adds this warp's columns of the product of `left`, from its column `first` on, and the cache.
  template <bool kTransposed, class Left>
  __device__ __forceinline__ static void multiply(FragmentSum<T>& sum, Left& left, int first,
                                                  Shared& shared, int depth) {
#pragma unroll
    for (int at = 0; at < kSide; at += kFragment) {
      if (at >= depth) break;
      Factor<LeftSide, T, false> rows;
      Factor<RightSide, T, kTransposed> cached;
      rows.take(left, 0, first + at);
      cached.take(shared.cache, at, warp() * kFragment);
      sum.add(rows, cached);
    }
  }

  /// The dot products with one panel's keys.
  __device__ __forceinline__ void score(Shared& shared, int key) {
    const auto width = static_cast<int>(problem_.size.head_size);
    const bool has_keys = key + (warp() * kFragment) < count_;
    FragmentSum<T> sum;
    sum.clear();
    for (int feature = 0; feature < width; feature += kSide) {
      put_next(shared);
      put_run(shared.queries, own_row(), next_query_);
      __syncthreads();
      const bool ends_row = feature + kSide >= width;
      if (ends_row && key + kSide >= count_) {
        fetch_values(0, 0);
      } else {
        fetch_keys(ends_row ? key + kSide : key, ends_row ? 0 : feature + kSide);
      }
      if (has_keys) multiply<true>(sum, shared.queries, 0, shared, width - feature);
      __syncthreads();
    }
    if (has_keys) sum.put(shared.scores, 0, key + (warp() * kFragment));
  }

  /// A warp turns one head's dot products into their softmax.
  __device__ __forceinline__ void weigh(Shared& shared, int member, Span<float> log_sums) const {
    const AttentionSize& size = problem_.size;
    const RowScores rule(problem_.rules, problem_.origin, item_ % size.kv_heads,
                         first_member_ + member, query_);
    const std::int64_t first_seen = problem_.rules.first_key(query_);
    Values scores = values_of([&](int i) {
      const int key = (i * kWarp) + lane();
      if (key >= count_) return -INFINITY;
      const std::int64_t position = held_position(first_key() + key, query_, size.seq);
      if (position < first_seen) return -INFINITY;
      return rule(problem_.scale * *shared.scores.at(member, key), position).value;
    });
    static_assert(kLongestSplit == kRun * kWarp);
    float most = kNoKeys;
    for_each_place([&](int i) { most = fmaxf(most, scores[i]); });
    most = warp_reduce<Greater>(most);
    float total = 0;
    for_each_place([&](int i) { total += scores[i] = __expf(scores[i] - most); });
    total = warp_reduce<Plus>(total);
    if (total == 0) total = 1;
    __syncwarp();  // No lane may overwrite a score that another has yet to read.
    const float share = 1 / total;
    for_each_place([&](int i) {
      if (i * kWarp < count_)
        *shared.weights.at(member, (i * kWarp) + lane()) = static_cast<T>(share * scores[i]);
    });
    const std::int64_t row = row_of(member);
    if (lane() == 0)
      log_sums[problem_.splits == 1 ? problem_.log_sum_of(row) : (row * problem_.splits) + split_] =
          most + logf(total);
  }

  /// The weighted average of one panel's features of the values.
  __device__ __forceinline__ void average(Shared& shared, int feature, const Output& out) {
    const std::int64_t width = problem_.size.value_size;
    const bool has_features = feature + (warp() * kFragment) < width;
    FragmentSum<T> sum;
    sum.clear();
    for (int key = 0; key < count_; key += kSide) {
      put_next(shared);
      __syncthreads();
      const bool is_last = key + kSide >= count_;
      fetch_values(is_last ? 0 : key + kSide, is_last ? feature + kSide : feature);
      if (has_features) multiply<false>(sum, shared.weights, key, shared, count_ - key);
      __syncthreads();
    }
    if (count_ > 0) {
      if (has_features) sum.put(shared.results, 0, warp() * kFragment);
      __syncthreads();
    }
    const int column = feature + own_column();
    if (own_row() < members_ && column < width)
      store(out, (((row_of(own_row()) * problem_.splits) + split_) * width) + column,
            run_length(width - column),
            count_ > 0 ? shared.results.run_at(own_row(), own_column()) : Values{});
  }

  const CachedProblem& problem_;
  Span<const T> queries_;
  Span<const Entry> keys_;
  Span<const Entry> values_;
  int item_;  // the KV head, numbered across all sequences
  int first_member_;
  int members_;
  int split_;
  int query_;               // its position
  int count_;               // of the split's keys
  std::int64_t own_query_;  // where the row starts of which this thread loads a part
  std::array<Loaded, kSide / kRowsAtOnce> next_;
  Run<T> next_query_;
};

template <class T, class Entry>
__global__ void __launch_bounds__(kSplitThreads, 2)
    split_attention_kernel(const __grid_constant__ CachedProblem problem, Span<const T> queries,
                           Span<const Entry> keys, Span<const Entry> values,
                           Span<const std::int32_t> lengths, Output out, Span<float> log_sums) {
  SplitAttention<T, Entry>(problem, queries, keys, values, lengths).attend(out, log_sums);
}

/// Each block takes one head of one sequence. Each lane has a run of features, and the warps share
/// the splits.
__global__ void __launch_bounds__(kBlock)
    merge_splits_kernel(CachedProblem problem, Span<const float> parts,
                        Span<const float> part_log_sums, Output out, Span<float> log_sums) {
  const std::int64_t width = problem.size.value_size;
  const std::int64_t row = blockIdx.x;
  const std::int64_t first = row * problem.splits;
  const float most =
      reduce_row<Greater>(part_log_sums, first, problem.splits, [](float each) { return each; });
  const float total = reduce_row<Plus>(part_log_sums, first, problem.splits,
                                       [&](float each) { return __expf(each - most); });
  if (threadIdx.x == 0) log_sums[problem.log_sum_of(row)] = most + logf(total);
  for (std::int64_t feature = 0; feature < width; feature += std::int64_t{kWarp} * kRun) {
    const std::int64_t column = feature + (std::int64_t{lane()} * kRun);
    const int count = column < width ? run_length(width - column) : 0;
    Values sums{};
    for (int split = warp(); count > 0 && split < problem.splits; split += warps()) {
      const Run<float> part = load(parts, ((first + split) * width) + column, count);
      const float share = __expf(part_log_sums[first + split] - most) / total;
      for_each_place([&](int i) { sums[i] += share * part[i]; });
    }
    sums = sum_over_warps(sums);
    if (warp() == 0 && count > 0) store(out, (row * width) + column, count, sums);
  }
}

}  // namespace

void cached_attention(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<AttentionOptions>(call);
  const Shard& query = call.inputs[0];
  if (query.box.size() == 0) return;
  const AttentionSize size =
      cached_attention_size(query.box.extent, call.inputs[1].box.extent, options);
  const CacheSplits splits(size, std::min(size.seq, call.context->cached_keys));
  const CachedProblem problem{size,
                              options.rules,
                              attention_origin(call),
                              {call, size.batch},
                              TokenPlaces(query),
                              static_cast<float>(options.scale),
                              static_cast<int>(call.inputs[2].box.extent.back()),
                              static_cast<int>(splits.keys_each),
                              static_cast<int>(splits.count)};
  const auto attend = [&](const Output& out, Span<float> log_sums) {
    with_type(query.dtype(), [&]<class T>(T) {
      with_cache_type<T>(call.inputs[1].dtype(), [&]<class Entry>(Entry) {
        launch(queue, {splits.blocks(), kSplitThreads}, split_attention_kernel<T, Entry>, problem,
               read<T>(call, 0), read<Entry>(call, 1), read<Entry>(call, 2),
               read<std::int32_t>(call, 3), out, log_sums);
      });
    });
  };
  const Span<float> log_sums = floats(call.outputs[1]);
  if (splits.count == 1) {
    attend(output(call, 0), log_sums);
    return;
  }
  const std::int64_t rows = log_sums.size * splits.count;
  const Span<float> parts = floats(call.outputs[2]).part(0, rows * size.value_size);
  const Span<float> part_log_sums = floats(call.outputs[2]).part(parts.size, rows);
  attend(output(parts), part_log_sums);
  launch(queue, {log_sums.size, threads_for(kWarp * splits.count)}, merge_splits_kernel, problem,
         parts.read_only(), part_log_sums.read_only(), output(call, 0), log_sums);
}

}  // namespace tp_plan::cuda
