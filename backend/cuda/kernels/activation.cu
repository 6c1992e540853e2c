#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/nonlinearity.hpp"

namespace tp_plan::cuda {
namespace {

struct DeviceMath {
  __device__ static float exp(float x) { return __expf(x); }
  __device__ static float erfc(float x) { return erfcf(x); }
  __device__ static float tanh(float x) { return tanhf(x); }
};

/// The operands as rows. Dense operands are all one row, and with a token stride each token is one.
struct ActivationRows {
  explicit ActivationRows(const KernelCall& call) : width(call.inputs[0].box.size()) {
    int index = 0;
    for (const std::vector<Shard>* shards : {&call.inputs, &call.outputs}) {
      for (const Shard& shard : *shards) {
        const TokenPlaces places(shard);
        if (places.stride != places.width) width = places.width;
        strides[index++] = places.stride;
      }
    }
    row_runs = ceil_div(width, kRun);
    runs = width == 0 ? 0 : row_runs * (call.inputs[0].box.size() / width);
  }

  /// Calls `visit(at, count)` for this thread's runs. `at(i)` is a run's place in the ith operand.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    across_grid(runs, [&](std::int64_t run) {
      const std::int64_t row = run < row_runs ? 0 : run / row_runs;
      const std::int64_t column = (run - (row * row_runs)) * kRun;
      visit([&](int operand) { return (row * strides[operand]) + column; },
            run_length(width - column));
    });
  }

  std::int64_t width;
  std::int64_t row_runs = 0;
  std::int64_t runs = 0;
  std::array<std::int64_t, 5> strides{};  // of the inputs, and then of the outputs
};

struct Evaluated {
  Values values;
  Values slopes;
};

template <class T>
__device__ __forceinline__ Evaluated evaluate_run(const ActivationOptions& options,
                                                  const Run<T>& x) {
  return with_function(options.function, [&](auto function) {
    Evaluated result;
    for_each_place([&](int i) {
      const ValueAndSlope both =
          evaluate<decltype(function)::value, DeviceMath>(x[i], options.limit);
      result.values[i] = both.value;
      result.slopes[i] = both.slope;
    });
    return result;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    activation_kernel(ActivationOptions options, ActivationRows rows, Span<const T> in,
                      Span<const T> ups, Output out) {
  const bool gated = ups.size > 0;
  rows.for_each_run([&](const auto& at, int count) {
    const Run<T> x = load(in, at(0), count);
    const Run<T> up = gated ? load(ups, at(1), count) : Run<T>{};
    const Values y = evaluate_run(options, x).values;
    store(out, gated ? at(2) : at(1), count, values_of([&](int i) {
            return gated ? y[i] * multiplier<DeviceMath>(options, up[i]).value : y[i];
          }));
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    activation_backward_kernel(ActivationOptions options, ActivationRows rows,
                               Span<const T> incoming, Span<const T> in, Span<const T> ups,
                               Output gradient, Output up_gradient) {
  const bool gated = ups.size > 0;
  rows.for_each_run([&](const auto& at, int count) {
    const Run<T> x = load(in, at(1), count);
    const Run<T> dy = load(incoming, at(0), count);
    const Run<T> up = gated ? load(ups, at(2), count) : Run<T>{};
    const Evaluated y = evaluate_run(options, x);
    if (gated)
      store(up_gradient, at(4), count, values_of([&](int i) {
              return dy[i] * y.values[i] * multiplier<DeviceMath>(options, up[i]).slope;
            }));
    store(gradient, gated ? at(3) : at(2), count, values_of([&](int i) {
            return dy[i] * (gated ? y.slopes[i] * multiplier<DeviceMath>(options, up[i]).value
                                  : y.slopes[i]);
          }));
  });
}

}  // namespace

void activation(const Queue& queue, const KernelCall& call) {
  const ActivationRows rows(call);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_runs(queue, rows.runs), activation_kernel<T>,
           options_of<ActivationOptions>(call), rows, read<T>(call, 0), read<T>(call, 1),
           output(call, 0));
  });
}

void activation_backward(const Queue& queue, const KernelCall& call) {
  const ActivationRows rows(call);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_runs(queue, rows.runs), activation_backward_kernel<T>,
           options_of<ActivationOptions>(call), rows, read<T>(call, 0), read<T>(call, 1),
           read<T>(call, 2), output(call, 0), output(call, 1));
  });
}

}  // namespace tp_plan::cuda
