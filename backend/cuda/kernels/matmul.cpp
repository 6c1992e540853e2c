#include "backend/cuda/kernels/product.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan::cuda {
namespace {

Matrices matrices_of(const Shard& shard, std::int64_t rows, std::int64_t columns,
                     bool transposed = false) {
  const std::int64_t stride = shard.layout->token_stride;
  const std::int64_t width = transposed ? rows : columns;
  return {shard.data, shard.dtype(), stride > 0 ? stride : width, rows * columns, transposed};
}

Product product_of(const KernelCall& call) {
  const auto& options = options_of<MatmulOptions>(call);
  const MatmulInputs optional(*call.kernel);
  const Shard& out = call.outputs[0];
  const MatmulSize size = matmul_size(call.inputs[0].box.extent, out.box.extent, options);
  Product product{size, static_cast<float>(options.scale),
                  matrices_of(call.inputs[0], size.m, size.k, options.transpose_a),
                  matrices_of(call.inputs[1], size.k, size.n, options.transpose_b),
                  matrices_of(out, size.m, size.n)};
  if (optional.bias >= 0) product.bias = matrices_of(call.inputs[optional.bias], 1, size.n);
  if (optional.addend >= 0)
    product.addend = matrices_of(call.inputs[optional.addend], size.m, size.n);
  if (out.accumulate) product.addend = product.c;
  if (optional.scale >= 0) product.b_scale = call.inputs[optional.scale].data;
  product.gradient_input = options.gradient_input;
  return product;
}

void multiply(const Queue& queue, const Product& product) {
  const bool accumulates = product.addend.data == product.c.data;
  if (product.bias.data == nullptr && (product.addend.data == nullptr || accumulates)) {
    gemm(queue, product.size, product.scale, product.a, product.b, product.c, accumulates);
  } else {
    lt_product(queue, product);
  }
}

/// The part of a product from row `m`, column `n` and term `k` on.
Product product_from(Product product, std::int64_t m, std::int64_t n, std::int64_t k) {
  product.size = {1, product.size.m - m, product.size.n - n, product.size.k - k};
  product.a = product.a.without(m, k);
  product.b = product.b.without(k, n);
  product.c = product.c.without(m, n);
  if (product.bias.data != nullptr) product.bias = product.bias.without(0, n);
  if (product.addend.data != nullptr) product.addend = product.addend.without(m, n);
  return product;
}

}  // namespace

/// Padded rows align every row's start, but the fast kernels want aligned sides too. So the last
/// few classes of an odd vocabulary get a small product of their own.
void matmul(const Queue& queue, const KernelCall& call) {
  Product product = product_of(call);
  if (options_of<MatmulOptions>(call).quantised) {
    ensure(call.outputs.size() == 2, "a quantised product is in fp8, and has its workspace");
    fp8_product(queue, product, call.outputs[1]);
    return;
  }
  std::int64_t MatmulSize::* const side = padded_side(*call.kernel);
  const std::int64_t tail = side == nullptr ? 0 : tail_of(product.size.*side);
  if (tail > 0) {
    MatmulSize first{};
    first.*side = product.size.*side - tail;
    // The tail goes first, so that only its small share of a sum is rounded twice.
    multiply(queue, product_from(product, first.m, first.n, first.k));
    product.size.*side -= tail;
    if (side == &MatmulSize::k) {
      product.bias = {};
      product.addend = product.c;
    }
  }
  multiply(queue, product);
}

}  // namespace tp_plan::cuda
