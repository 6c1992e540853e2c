#include <cblas.h>
#include <semaphore.h>

#include <limits>

#include "backend/cpu/blas.hpp"
#include "core/error.hpp"

// OpenBLAS calls this itself before a fork, and starts its threads again when it needs them.
extern "C" [[gnu::weak]] int blas_thread_shutdown_();  // NOLINT(readability-identifier-naming)

namespace tp_plan::cpu {
namespace {

/// Loading it starts a thread for each core, which spins for a tenth of a second. None is used.
[[gnu::constructor]] void stop_idle_threads() {
  if (blas_thread_shutdown_ != nullptr) blas_thread_shutdown_();
}

/// OpenBLAS has work buffers for only so many callers at once.
class BlasTurn {
 public:
  BlasTurn() {
    while (sem_wait(turns()) != 0) {  // interrupted by a signal
    }
  }
  BlasTurn(const BlasTurn&) = delete;
  BlasTurn& operator=(const BlasTurn&) = delete;
  ~BlasTurn() { sem_post(turns()); }

 private:
  static sem_t* turns() {
    constexpr unsigned kMostCallers = 48;
    static sem_t semaphore;
    static const bool ready = sem_init(&semaphore, 0, kMostCallers) == 0;
    ensure(ready, "no semaphore");
    return &semaphore;
  }
};

blasint extent(std::int64_t value) {
  if (value > std::numeric_limits<blasint>::max()) {
    throw RunError("a matrix has a side too long for this OpenBLAS; use a smaller --micro-batch");
  }
  return static_cast<blasint>(value);
}

}  // namespace

void prepare_blas() {
  if (openblas_get_parallel() == OPENBLAS_SEQUENTIAL) {
    throw RunError(
        "this OpenBLAS is the serial build, which computes wrong results when several ranks call "
        "it\n"
        "  install the pthread build (libopenblas0-pthread on Debian and Ubuntu)");
  }
  openblas_set_num_threads(1);
}

void blas_gemm(const ProductSize& size, float scale, Matrix a, Matrix b, Matrix c,
               bool accumulate) {
  const BlasTurn turn;
  cblas_sgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
              b.transposed ? CblasTrans : CblasNoTrans, extent(size.m), extent(size.n),
              extent(size.k), scale, a.data, extent(a.row_stride), b.data, extent(b.row_stride),
              accumulate ? 1 : 0, c.data, extent(c.row_stride));
}

}  // namespace tp_plan::cpu
