"""An accelerator named "sim" whose memory is the host's. Unlike fake tensors it has values.

As CUDA does, it refuses to mix with host tensors, runs backward on another thread and has its own
generator. Like Apple's MPS it has no float64. It counts the transfers that would make the host
wait. It cannot be uninstalled.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
waits = []
_generator = torch.Generator()
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Module(backend_registration._DummyBackendModule):
    manual_seed = manual_seed_all = _generator.manual_seed

    def get_rng_state(self, device=0):
        return _generator.get_state()

    def set_rng_state(self, state, device=0):
        _generator.set_state(state)

    def synchronize(self, device=None):
        waits.append(f"synchronize {device}")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="sim:0", **layout
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})


def _run(func, *args, **kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    on_host = [t for t in tensors if not isinstance(t, OnDevice)]
    stays = torch.device(kwargs.get("device") or "sim").type == "sim"
    if func is aten.copy_.default or func is aten._to_copy.default:
        stays = isinstance(args[0], OnDevice) if func is aten.copy_.default else stays
        is_async = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        waits.extend([func] * bool(not stays or (on_host and not is_async)))
    elif func.overloadpacket in _INDEXING and isinstance(args[0], OnDevice):
        waits.extend([func] * any(t.dtype == torch.bool for t in tensors[1:]))
    elif any(t.dim() for t in on_host) or (on_host and func._schema.is_mutable and args[0].is_cpu):
        raise RuntimeError(f"{func} got tensors on sim:0 and on the CPU")
    elif _DATA_DEPENDENT & set(func.tags):
        waits.append(func)
    held, options = tree_map(lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs))
    if "device" in options:
        options["device"] = torch.device("cpu")
    host_state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
    if host_state is not None:
        torch.set_rng_state(_generator.get_state())
    result = func(*held, **options)
    if host_state is not None:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
    if not stays:
        return result
    if any(getattr(t, "dtype", None) == torch.float64 for t in tree_leaves(result)):
        raise TypeError(f"{func} makes a float64 tensor on a device that has none")
    result = tree_map(lambda t: OnDevice(t) if isinstance(t, torch.Tensor) else t, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if tensors else result


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    install.library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        install.library.impl(op, lambda *a, op=op, **k: _run(op, *a, **k), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default):
        install.library.impl(op, lambda *a, op=op, **k: _run(op, *a, **k), "PrivateUse1")
    install.library.impl(
        "_copy_from", lambda a, b, *rest: _run(aten.copy_.default, b, a, *rest), "PrivateUse1"
    )
