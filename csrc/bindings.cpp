// The private module vpkernels._native. It takes addresses and sizes, never tensors, so it does
// not link libtorch and survives torch upgrades; vpkernels/functional/ checks every argument.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <tuple>
#include <vector>

#include "problems.h"

namespace py = pybind11;
using namespace vp;

namespace {

// Converts to whichever pointer a problem's field holds.
struct Address {
  std::uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace

namespace pybind11::detail {
template <>
struct type_caster<Address> {
  PYBIND11_TYPE_CASTER(Address, const_name("int"));
  bool load(handle source, bool) {
    value.value = source.cast<std::uintptr_t>();
    return true;
  }
};
}  // namespace pybind11::detail

namespace {

using ActivationTuple = std::tuple<int, int, float>;
using PlacementTuple = std::tuple<int, int, Address, int>;

Activation unpack(ActivationTuple fields) {
  const auto [function, approx, probit_scale] = fields;
  return {Function(function), Approx(approx), probit_scale};
}

Placement unpack(PlacementTuple fields) {
  const auto [threads, device, stream, dtype] = fields;
  return {threads, device, stream, Dtype(dtype)};
}

void activation(const Kernels& kernels, PlacementTuple placement, Index size, ActivationTuple rule, Address mean,
                Address var, Address grad_mean, Address grad_var, Address out_mean, Address out_var) {
  kernels.activation({size, unpack(rule), mean, var, grad_mean, grad_var, out_mean, out_var}, unpack(placement));
}

void affine(const Kernels& kernels, PlacementTuple placement, Index rows, Index inputs, Index outputs, float rho,
            float dropout, ActivationTuple rule, Address mean, Address var, Address weight, Address bias,
            Address weight_var, Address bias_var, Address planes, Address out_mean, Address out_var) {
  kernels.affine({rows, inputs, outputs, rho, dropout, unpack(rule), mean, var, weight, bias, weight_var, bias_var,
                  planes, out_mean, out_var},
                 unpack(placement));
}

void affine_backward(const Kernels& kernels, PlacementTuple placement, Index rows, Index inputs, Index outputs,
                     Address weight, Address operands, Address by_planes, Address to_operands, Address to_weight) {
  kernels.affine_backward({rows, inputs, outputs, weight, operands, by_planes, to_operands, to_weight},
                          unpack(placement));
}

void steps(const Kernels& kernels, PlacementTuple placement, int cell, const std::vector<Index>& batch_sizes,
           Index rows, Index hidden, Index width, bool reverse, float rho, float projection_rho, float dropout,
           ActivationTuple gate, Address planes, Address weight, Address bias, Address projection, Address first_mean,
           Address first_var, Address h_mean, Address h_var, Address c_mean, Address c_var, Address out_mean,
           Address out_var) {
  if (rows == 0) return;
  kernels.steps({Cell(cell), Index(batch_sizes.size()), rows, hidden, width, batch_sizes.data(), reverse, rho,
                 projection_rho, dropout, unpack(gate), planes, weight, bias, projection, first_mean, first_var,
                 h_mean, h_var, c_mean, c_var, out_mean, out_var},
                unpack(placement));
}

void max_pool(const Kernels& kernels, PlacementTuple placement, Index maps, Index inputs, Index outputs, Index taps,
              Address windows, Address mean, Address var, Address out_mean, Address out_var) {
  kernels.max_pool({maps, inputs, outputs, taps, windows, mean, var, out_mean, out_var}, unpack(placement));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("activation", activation, without_gil)
      .def("affine", affine, without_gil)
      .def("affine_backward", affine_backward, without_gil)
      .def("steps", steps, without_gil)
      .def("max_pool", max_pool, without_gil);

  py::dict instruction_sets;  // those this processor has, slowest first
  instruction_sets["portable"] = portable_kernels;
#ifdef VP_WITH_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) instruction_sets["avx2"] = avx2_kernels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    instruction_sets["avx512"] = avx512_kernels;
  module.attr("is_intel") = bool(__builtin_cpu_is("intel"));
#else
  module.attr("is_intel") = false;
#endif
  module.attr("instruction_sets") = instruction_sets;
#ifdef VP_WITH_CUDA
  module.attr("cuda") = cuda_kernels;
#else
  module.attr("cuda") = py::none();
#endif
}
