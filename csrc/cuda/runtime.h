// All that the kernels need from CUDA's host API. tests/cuda_host/ has a stand-in for this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../problems.h"

#define VP_UNROLL _Pragma("unroll")

namespace vp {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("vpkernels CUDA: ") + cudaGetErrorString(status));
}

// The caller has made the tensors' device current; cudart is linked statically, so this copy is told too.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, const Placement& placement,
            Arguments... arguments) {
  check(cudaSetDevice(placement.device));
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(placement.stream)>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace vp
