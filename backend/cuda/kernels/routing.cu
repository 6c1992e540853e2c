#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/router.hpp"

// The kernels that bring tokens to the rows of their experts, and back.
namespace tp_plan::cuda {
namespace {

using Integers = Span<const std::int32_t>;

/// The lanes of a warp share the work of each search for the best expert.
struct AcrossWarp {
  template <class Merit, class Allowed>
  __device__ int operator()(const Merit& merit, int first, int end, int previous,
                            const Allowed& allowed) const {
    ScoredIndex best = best_after(merit, first + lane(), end, kWarp, previous, allowed);
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      const ScoredIndex other{__shfl_xor_sync(kAllLanes, best.index, distance),
                              __shfl_xor_sync(kAllLanes, best.rank, distance)};
      if (other.beats(best)) best = other;
    }
    return best.index;
  }
};

/// Each warp routes one token.
template <class T>
__global__ void __launch_bounds__(kWarp)
    choose_kernel(RouteOptions options, int count, Span<const T> logits, Span<const T> biases,
                  Span<std::int32_t> experts, Span<float> weights) {
  const int k = options.top_k;
  rows_across_blocks(logits.size / count, [&](std::int64_t token) {
    const auto logit = [&](int expert) {
      return static_cast<float>(logits[(token * count) + expert]);
    };
    const auto merit = [&](int expert) {
      return merit_of(options, logit(expert),
                      biases.size > 0 ? static_cast<float>(biases[expert]) : 0);
    };
    choose_experts(options, merit, count, AcrossWarp(), [&](int choice, int expert) {
      if (lane() == 0) experts[(token * k) + choice] = expert;
    });
    if (lane() == 0)
      weigh_experts(options, logit, count, experts.part(token * k, k), weights.part(token * k, k));
  });
}

/// Each block takes one of the rank's experts, and numbers the tokens that chose it, in order. Each
/// thread has a run of the choices, and starts from the count of the threads before it.
__global__ void __launch_bounds__(kBlock)
    number_kernel(std::int64_t capacity, int first, int end, Integers experts,
                  Span<std::int32_t> rows, Span<std::int32_t> counts) {
  static_assert(kBlock * kRun == kChoicesAtOnce);
  rows_across_blocks(counts.size, [&](std::int64_t expert) {
    int earlier = 0;
    for (std::int64_t start = 0; start < experts.size && first + expert < end;
         start += std::int64_t{blockDim.x} * kRun) {
      const std::int64_t choice = start + (std::int64_t{threadIdx.x} * kRun);
      const int count = choice < experts.size ? run_length(experts.size - choice) : 0;
      const Run<std::int32_t> run = count > 0 ? load(experts, choice, count) : Run<std::int32_t>{};
      const auto is_chosen = [&](int i) { return i < count && run.stored(i) == first + expert; };
      int own = 0;
      for_each_place([&](int i) { own += is_chosen(i) ? 1 : 0; });
      const Prefix chosen = block_prefix(own);
      int number = earlier + chosen.before;
      for_each_place([&](int i) {
        if (!is_chosen(i)) return;
        rows[choice + i] = number < capacity ? number : -1;
        ++number;
      });
      earlier += chosen.total;
    }
    if (threadIdx.x == 0)
      counts[expert] = static_cast<int>(std::min<std::int64_t>(earlier, capacity));
  });
}

__global__ void __launch_bounds__(kBlock)
    place_kernel(int first, int end, Integers experts, Integers counts, Span<std::int32_t> rows) {
  across_grid(rows.size, [&](std::int64_t choice) {
    if (experts[choice] < first || experts[choice] >= end) rows[choice] = -1;
    if (rows[choice] < 0) return;
    int earlier = 0;
    for (int expert = 0; first + expert < experts[choice]; ++expert) earlier += counts[expert];
    rows[choice] += earlier;
  });
}

/// Each block takes one pair of a token and a chosen expert.
template <class T>
__global__ void __launch_bounds__(kBlock)
    weight_gradients_kernel(int top_k, std::int64_t width, Integers rows, Span<const T> results,
                            Span<const T> incoming, Span<float> gradients) {
  rows_across_blocks(rows.size, [&](std::int64_t choice) {
    float total = 0;
    runs_across_block(rows[choice] < 0 ? 0 : width, 0, [&](std::int64_t column, int count) {
      const Run<T> y = load(results, (rows[choice] * width) + column, count);
      const Run<T> dy = load(incoming, (choice / top_k * width) + column, count);
      for_each_place([&](int i) { total += y[i] * dy[i]; });
    });
    total = block_reduce<Plus>(total);
    if (threadIdx.x == 0) gradients[choice] = total;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    logit_gradients_kernel(RouteOptions options, int count, Span<const T> logits, Integers experts,
                           Span<const float> weights, Span<const float> weight_gradients,
                           Output out) {
  const int k = options.top_k;
  across_grid(logits.size / count, [&](std::int64_t token) {
    logit_gradients(
        options, [&](int expert) { return static_cast<float>(logits[(token * count) + expert]); },
        count, experts.part(token * k, k), weights.part(token * k, k),
        weight_gradients.part(token * k, k),
        [&](int expert, float gradient) { store(out, (token * count) + expert, 1, {gradient}); });
  });
}

/// If there are no weights, every chosen expert has a weight of 1.
template <class T>
__global__ void __launch_bounds__(kBlock)
    dispatch_kernel(int top_k, std::int64_t width, Integers rows, Span<const float> weights,
                    Span<const T> in, Output out) {
  rows_across_blocks(rows.size / top_k, [&](std::int64_t token) {
    runs_across_block(width, 0, [&](std::int64_t column, int count) {
      const Run<T> x = load(in, (token * width) + column, count);
      for (std::int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        if (rows[choice] < 0) continue;
        const float weight = weights.size > 0 ? weights[choice] : 1;
        store(out, (rows[choice] * width) + column, count,
              values_of([&](int i) { return weight * x[i]; }));
      }
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    sum_choices_kernel(int top_k, std::int64_t width, Integers rows, Span<const float> weights,
                       Span<const T> results, Output out) {
  rows_across_blocks(rows.size / top_k, [&](std::int64_t token) {
    runs_across_block(width, 0, [&](std::int64_t column, int count) {
      Values total{};
      for (std::int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        if (rows[choice] < 0) continue;
        const Run<T> y = load(results, (rows[choice] * width) + column, count);
        const float weight = weights.size > 0 ? weights[choice] : 1;
        for_each_place([&](int i) { total[i] += weight * y[i]; });
      }
      store(out, (token * width) + column, count, total);
    });
  });
}

/// Launches either of the two kernels above.
template <class T, class Function>
void launch_for_tokens(const Queue& queue, const KernelCall& call, Function kernel) {
  const Rows choices(call.inputs[1]);
  const std::int64_t width = Rows(call.inputs[0]).width;
  launch(queue, grid_of_rows(choices.count, width), kernel, static_cast<int>(choices.width), width,
         read<std::int32_t>(call, 1), input(call, 2).as<const float>(), read<T>(call, 0),
         output(call, 0));
}

}  // namespace

void route(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const Rows tokens(call.inputs[0]);
  const auto experts = output(call, 0).as<std::int32_t>();
  const auto rows = output(call, 2).as<std::int32_t>();
  const auto counts = output(call, 3).as<std::int32_t>();
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(tokens.count, 1), choose_kernel<T>, options,
           static_cast<int>(tokens.width), read<T>(call, 0), read<T>(call, 1), experts,
           floats(call.outputs[1]));
  });
  const auto [first, end] = own_experts(call);
  launch(queue, grid_of_rows(counts.size, experts.size), number_kernel, options.capacity, first,
         end, experts.read_only(), rows, counts);
  launch(queue, grid_of_runs(queue, rows.size), place_kernel, first, end, experts.read_only(),
         counts.read_only(), rows);
}

void route_backward(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const Rows tokens(call.inputs[0]);
  const std::int64_t width = Rows(call.inputs[5]).width;
  const Span<float> weight_gradients = floats(call.outputs[0]);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(weight_gradients.size, width), weight_gradients_kernel<T>,
           options.top_k, width, read<std::int32_t>(call, 3), read<T>(call, 4), read<T>(call, 5),
           weight_gradients);
    launch(queue, grid_of_runs(queue, tokens.count), logit_gradients_kernel<T>, options,
           static_cast<int>(tokens.width), read<T>(call, 0), read<std::int32_t>(call, 1),
           read<float>(call, 2), weight_gradients.read_only(), output(call, 1));
  });
}

void dispatch(const Queue& queue, const KernelCall& call) {
  with_type(call.inputs[0].dtype(),
            [&]<class T>(T) { launch_for_tokens<T>(queue, call, dispatch_kernel<T>); });
}

void combine(const Queue& queue, const KernelCall& call) {
  with_type(call.inputs[0].dtype(),
            [&]<class T>(T) { launch_for_tokens<T>(queue, call, sum_choices_kernel<T>); });
}

}  // namespace tp_plan::cuda
