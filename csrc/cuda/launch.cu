// Chooses a kernel's variant and launches it. Nothing here allocates or synchronises.
#ifndef VP_CUDA_RUNTIME
#define VP_CUDA_RUNTIME "runtime.h"
#endif
#ifndef VP_MAX_BLOCKS
#define VP_MAX_BLOCKS (1 << 20)
#endif

#include <algorithm>
#include <type_traits>

#include "elementwise.cuh"
#include "groups.cuh"
#include "recurrent.cuh"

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
    const bool wide = p.inputs % count == 0 && aligned(p.mean, p.var, p.weight, p.weight_var);
    const auto kernel = p.weight_var  ? (wide ? affine_kernel<T, 4, kBatchTile, true> : affine_kernel<T, 1, kBatchTile, true>)
                        : !wide       ? affine_kernel<T, 1, kBatchTile, false>
                        : p.rows == 1 ? affine_kernel<T, count, 1, false>
                                      : affine_kernel<T, count, kBatchTile, false>;
    launch(kernel, blocks_for(tasks * kWarp), kThreads, placement, p, tasks);
  });
}

void steps(const StepsProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int count = 16 / sizeof(T);
    const bool wide = p.hidden % count == 0 && aligned(p.weight, p.h_mean, p.h_var, p.out_mean, p.out_var);
    const auto kernel = wide ? step_kernel<T, count, kBatchTile> : step_kernel<T, 1, kBatchTile>;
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

template <class Problem>
void launch_over(Index threads, void (*kernel)(Problem), const Problem& p, const Placement& placement) {
  if (threads > 0) launch(kernel, blocks_for(threads), kThreads, placement, p);
}

void operands(const StagedProblem& staged, const Placement& placement) {
  const AffineProblem& p = staged.affine;
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool wide =
        p.inputs % 4 == 0 && aligned(p.mean, p.var, p.weight, p.weight_var, staged.x_operands, staged.w_operands);
    auto kernel = wide ? operands_kernel<T, __nv_bfloat16, 4> : operands_kernel<T, __nv_bfloat16, 1>;
    if constexpr (std::is_same_v<T, float>)
      if (!p.bfloat16) kernel = wide ? operands_kernel<T, float, 4> : operands_kernel<T, float, 1>;
    launch_over((p.rows + p.outputs) * p.inputs / (wide ? 4 : 1), kernel, staged, placement);
  });
}

void finish(const StagedProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    launch_over(p.affine.rows * p.affine.outputs, finish_kernel<decltype(zero)>, p, placement);
  });
}

void affine_backward(const AffineBackwardProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    launch_over((p.rows + p.outputs) * p.inputs + p.outputs, affine_backward_kernel<decltype(zero)>, p, placement);
  });
}

void cell_backward(const CellBackwardProblem& p, const Placement& placement) {
  launch_over(p.rows * p.hidden, cell_backward_kernel, p, placement);
}

Index outputs_of(Windows w) { return w.maps * w.outputs * w.channels; }

void max_pool(const MaxPoolProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    launch_over(outputs_of(p.windows), max_pool_kernel<decltype(zero)>, p, placement);
  });
}

void max_pool_backward(const MaxPoolBackwardProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    launch_over(outputs_of(p.windows), max_pool_backward_kernel<decltype(zero)>, p, placement);
  });
}

void curve(const CurveProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_over(p.size, p.grad_mean ? curve_kernel<T, true> : curve_kernel<T, false>, p, placement);
  });
}

// A group gets a lane for about four of its values, up to a warp.
template <class Problem>
void launch_groups(void (*kernel)(Problem, int), const Problem& p, const Placement& placement) {
  const Index groups = p.groups.rows * p.groups.count, size = p.groups.channels * p.groups.positions;
  int width = 1;
  while (width < kWarp && 4 * width < size) width *= 2;
  if (groups > 0 && size > 0) launch(kernel, blocks_for(groups * width), kThreads, placement, p, width);
}

void norm(const NormProblem& p, const Placement& placement) {
  launch_groups(p.grad_var ? groups_kernel<NormProblem, true> : groups_kernel<NormProblem, false>, p, placement);
}

void softmax(const SoftmaxProblem& p, const Placement& placement) {
  launch_groups(p.grad_var ? groups_kernel<SoftmaxProblem, true> : groups_kernel<SoftmaxProblem, false>, p, placement);
}

void dropout(const DropoutProblem& p, const Placement& placement) {
  with_dtype(placement.dtype, [&](auto zero) { launch_over(p.size, dropout_kernel<decltype(zero)>, p, placement); });
}

void channels(const ChannelsProblem& p, const Placement& placement) {
  launch_over(p.rows * p.positions, channels_kernel, p, placement);
}

}  // namespace

const Kernels cuda_kernels = {activation, curve, norm, softmax, affine, steps, cell_backward, max_pool, max_pool_backward,
                              dropout, channels, nullptr, nullptr, nullptr, affine_backward, operands, finish};

}  // namespace vp
