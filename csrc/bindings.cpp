// The private module vpkernels._native. It asks tensors only for their addresses, so it does
// not link libtorch and survives torch upgrades; vpkernels/functional/ checks every argument.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "problems.h"

namespace py = pybind11;
using namespace vp;

namespace {

py::object attribute(py::handle owner, PyObject* name) {
  PyObject* const found = PyObject_GetAttr(owner.ptr(), name);
  if (!found) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(found);
}

// Making a name's string at every call would cost more than a small kernel.
#define VP_ATTRIBUTE(owner, name) \
  attribute(owner, [] { static PyObject* const interned = PyUnicode_InternFromString(#name); return interned; }())

Dtype dtype_of(py::handle dtype) {
  static const py::handle torch = py::module_::import("torch").release();
  if (dtype.is(VP_ATTRIBUTE(torch, float32))) return Dtype::float32;
  if (dtype.is(VP_ATTRIBUTE(torch, bfloat16))) return Dtype::bfloat16;
  if (dtype.is(VP_ATTRIBUTE(torch, float16))) return Dtype::float16;
  throw py::type_error("there are no kernels for " + std::string(py::str(dtype)));
}

void* address_of(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  const auto address = VP_ATTRIBUTE(tensor, data_ptr)().cast<std::uintptr_t>();
  // Sharding frameworks free a parameter's storage and keep its shape.
  if (address < 4096 && tensor.attr("numel")().cast<Index>())
    throw py::value_error("a tensor of shape " + std::string(py::str(py::tuple(py::list(tensor.attr("shape"))))) +
                          " has no storage");
  return reinterpret_cast<void*>(address);
}

template <class T>
void read(py::handle from, T& to) {
  if constexpr (std::is_pointer_v<T>) to = static_cast<T>(address_of(from));
  else if constexpr (std::is_enum_v<T>) to = T(from.cast<int>());
  else to = from.cast<T>();
}

// Reads the field of this name from the named tuple `from` into the struct `p`.
#define F(name) read(VP_ATTRIBUTE(from, name), p.name)

void read(py::handle from, Array& p) {
  p = {address_of(from), from.is_none() ? Dtype::float32 : dtype_of(VP_ATTRIBUTE(from, dtype))};
}

void read(py::handle from, Activation& p) { F(function), F(approx), F(probit_scale); }

void read(py::handle from, ActivationProblem& p) {
  F(size), F(activation), F(mean), F(var), F(grad_mean), F(grad_var), F(out_mean), F(out_var);
}

void read(py::handle from, Curve& p) { F(shape), F(first), F(second); }

void read(py::handle from, CurveProblem& p) {
  F(size), F(curve), F(channels), F(positions), F(mean), F(var), F(slopes), F(grad_mean), F(grad_var);
  F(out_mean), F(out_var), F(to_slopes);
}

// Python has the sizes of groups and windows among the problem's own fields.
void read(py::handle from, Groups& p) {
  read(VP_ATTRIBUTE(from, groups), p.count);
  F(rows), F(channels), F(positions), F(is_channels_last);
}

void read(py::handle from, Windows& p) { F(maps), F(inputs), F(outputs), F(channels), F(taps), F(table); }

void read(py::handle from, NormProblem& p) {
  read(from, p.groups);
  F(eps), F(is_centred), F(is_rough), F(mean), F(var), F(weight), F(bias), F(grad_mean), F(grad_var);
  F(out_mean), F(out_var), F(to_weight);
}

void read(py::handle from, SoftmaxProblem& p) {
  read(from, p.groups);
  F(is_log), F(mean), F(var), F(grad_mean), F(grad_var), F(out_mean), F(out_var);
}

void read(py::handle from, AffineProblem& p) {
  F(rows), F(inputs), F(outputs), F(rho), F(stored_rho), F(dropout), F(activation), F(mean), F(var);
  F(weight), F(bias), F(weight_var), F(bias_var), F(planes), F(out_mean), F(out_var), F(bfloat16);
}

void read(py::handle from, ConvolutionProblem& p) { F(affine), F(taps), F(in_positions), F(out_positions), F(windows); }

void read(py::handle from, StagedProblem& p) { F(affine), F(x_operands), F(w_operands), F(columns), F(parts); }

void read(py::handle from, AffineBackwardProblem& p) {
  F(rows), F(inputs), F(outputs), F(rho), F(stored_rho), F(dropout), F(mean), F(var), F(weight);
  F(grad_mean), F(grad_var), F(spread), F(to_mean), F(to_var), F(to_weight), F(to_bias);
}

void read(py::handle from, ProductsBackwardProblem& p) {
  F(rows), F(inputs), F(outputs), F(weight), F(operands), F(by_planes), F(to_operands), F(to_weight);
}

void read(py::handle from, StepsProblem& p) {
  thread_local std::vector<Index> batch_sizes;
  read(VP_ATTRIBUTE(from, batch_sizes), batch_sizes);
  p.batch_sizes = batch_sizes.data(), p.steps = batch_sizes.size();
  F(cell), F(rows), F(batch), F(gates), F(hidden), F(width), F(reverse), F(rho), F(stored_rho), F(projection_rho);
  F(dropout), F(gate), F(planes), F(weight), F(bias), F(projection), F(h_mean), F(h_var), F(c_mean), F(c_var);
  F(last_h_mean), F(last_h_var), F(last_c_mean), F(last_c_var), F(out_mean), F(out_var);
  F(out_c_mean), F(out_c_var), F(bfloat16);
}

void read(py::handle from, CellBackwardProblem& p) {
  F(cell), F(rows), F(offset), F(total), F(hidden), F(gates), F(rho), F(stored_rho), F(gate);
  F(from_x), F(from_h), F(c_mean), F(c_var);
  F(grad_out_mean), F(grad_out_var), F(grad_h_mean), F(grad_h_var), F(grad_c_mean), F(grad_c_var);
  F(to_gates), F(to_h_gates), F(to_c_mean), F(to_c_var);
}

void read(py::handle from, MaxPoolProblem& p) {
  read(from, p.windows);
  F(mean), F(var), F(out_mean), F(out_var);
}

void read(py::handle from, MaxPoolBackwardProblem& p) {
  read(from, p.windows);
  F(mean), F(var), F(grad_mean), F(grad_var), F(to_mean), F(to_var);
}

void read(py::handle from, ChannelsProblem& p) {
  F(rows), F(inputs), F(outputs), F(positions), F(in_var), F(var), F(gain), F(directions), F(spread), F(out_var);
}

void read(py::handle from, DropoutProblem& p) {
  F(size), F(sources), F(samples), F(first), F(strata), F(key), F(p), F(x), F(out);
}

template <class Problem>
auto bound(Kernel<Problem> Kernels::*kernel) {
  return [kernel](const Kernels& kernels, py::handle from, int threads, int device, std::uintptr_t stream,
                  py::handle dtype) {
    if (!(kernels.*kernel)) throw py::value_error("this backend has no such kernel");
    Problem problem = {};
    read(from, problem);
    const Placement placement = {threads, device, reinterpret_cast<void*>(stream), dtype_of(dtype)};
    const py::gil_scoped_release without_gil;
    (kernels.*kernel)(problem, placement);
  };
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("activation", bound(&Kernels::activation))
      .def("curve", bound(&Kernels::curve))
      .def("norm", bound(&Kernels::norm))
      .def("softmax", bound(&Kernels::softmax))
      .def("affine", bound(&Kernels::affine))
      .def("steps", bound(&Kernels::steps))
      .def("cell_backward", bound(&Kernels::cell_backward))
      .def("max_pool", bound(&Kernels::max_pool))
      .def("max_pool_backward", bound(&Kernels::max_pool_backward))
      .def("dropout", bound(&Kernels::dropout))
      .def("channels", bound(&Kernels::channels))
      .def("products_backward", bound(&Kernels::products_backward))
      .def("panels", bound(&Kernels::panels))
      .def("convolution", bound(&Kernels::convolution))
      .def("affine_backward", bound(&Kernels::affine_backward))
      .def("operands", bound(&Kernels::operands))
      .def("finish", bound(&Kernels::finish));

  py::dict instruction_sets;  // those this processor has, slowest first
  instruction_sets["portable"] = portable_kernels;
#ifdef VP_WITH_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) instruction_sets["avx2"] = avx2_kernels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    instruction_sets["avx512"] = avx512_kernels;
#if VP_KNOWS_BFLOAT16
  if (instruction_sets.contains("avx512") && __builtin_cpu_supports("avx512bf16"))
    instruction_sets["avx512_bfloat16"] = avx512_bfloat16_kernels;
#endif
  module.attr("is_intel") = bool(__builtin_cpu_is("intel"));
  module.attr("is_amd") = bool(__builtin_cpu_is("amd"));
#else
  module.attr("is_intel") = false;
  module.attr("is_amd") = false;
#endif
  module.attr("instruction_sets") = instruction_sets;
#ifdef VP_WITH_CUDA
  module.attr("cuda") = cuda_kernels;
#else
  module.attr("cuda") = py::none();
#endif
}
