// Chooses a kernel's variant and launches it. Nothing here allocates or synchronises.
#ifndef VP_CUDA_RUNTIME
#define VP_CUDA_RUNTIME "runtime.h"
#endif
#ifndef VP_MAX_BLOCKS
#define VP_MAX_BLOCKS (1 << 20)
#endif

#include <algorithm>

#include "device.cuh"

namespace vp {
namespace {

constexpr int kBatchTile = kWarp / kOutputs;

unsigned blocks_for(Index threads) { return std::min<Index>((threads + kThreads - 1) / kThreads, VP_MAX_BLOCKS); }

template <class... Pointers>
bool aligned(Pointers... pointers) {
  return (... | reinterpret_cast<std::uintptr_t>(pointers)) % 16 == 0;
}

template <class Body>
void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) body(float());
  else if (dtype == Dtype::bfloat16) body(__nv_bfloat16());
  else body(__half());
}

Index warp_tasks(Index groups, Index rows) { return groups * ((rows + kBatchTile - 1) / kBatchTile); }

void activation(const ActivationProblem& p, const Placement& placement) {
  if (p.size == 0) return;
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool wide = p.size % 4 == 0 && aligned(p.mean, p.var, p.grad_mean, p.grad_var, p.out_mean, p.out_var);
    const auto kernel = p.grad_mean ? (wide ? activation_kernel<T, 4, true> : activation_kernel<T, 1, true>)
                                    : (wide ? activation_kernel<T, 4, false> : activation_kernel<T, 1, false>);
    launch(kernel, blocks_for(wide ? p.size / 4 : p.size), kThreads, placement, p);
  });
}

void affine(const AffineProblem& p, const Placement& placement) {
  const Index tasks = warp_tasks((p.outputs + kOutputs - 1) / kOutputs, p.rows);
  if (tasks == 0) return;
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int count = 16 / sizeof(T);
    const bool wide = p.inputs % count == 0 && aligned(p.mean, p.var, p.weight);
    const auto kernel = !wide         ? affine_kernel<T, 1, kBatchTile>
                        : p.rows == 1 ? affine_kernel<T, count, 1>
                                      : affine_kernel<T, count, kBatchTile>;
    launch(kernel, blocks_for(tasks * kWarp), kThreads, placement, p, tasks);
  });
}

void steps(const StepsProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int count = 16 / sizeof(T);
    const bool wide = p.hidden % count == 0 && aligned(p.weight, p.first_mean, p.first_var, p.out_mean, p.out_var);
    const auto kernel = wide ? lstm_kernel<T, count, kBatchTile> : lstm_kernel<T, 1, kBatchTile>;
    StepRows step = {};
    for (Index t = 0, done = 0; t < p.steps; ++t) {
      const Index rows = p.batch_sizes[p.reverse ? p.steps - 1 - t : t];
      step = {p.reverse ? p.rows - done - rows : done, rows, step.offset, step.rows};
      done += rows;
      const Index tasks = warp_tasks(p.hidden, rows);
      if (tasks > 0) launch(kernel, blocks_for(tasks * kWarp), kThreads, placement, p, step, tasks);
    }
  });
}

}  // namespace

const Kernels cuda_kernels = {activation, affine, steps, nullptr, nullptr};

}  // namespace vp
