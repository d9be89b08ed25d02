"""A second torch device, which computes on the CPU and is as strict as CUDA about mixing the two.

torch cannot forget a device, so `install` is for a process of its own.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
NAME = "standin"
POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )

    def __init__(self, values):
        self.values_on_cpu = values

    def tolist(self):
        return self.values_on_cpu.tolist()

    def numpy(self, *, force=False):
        return self.values_on_cpu.numpy(force=True) if force else super().numpy()

    def __repr__(self):
        return f"OnGpu({self.values_on_cpu!r})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **(kwargs or {}))


def _compute(operation, *args, **kwargs):
    _refuse_a_mix(operation, args, kwargs)
    device = kwargs.get("device")
    leaves_it = device is not None and device.type == "cpu"
    if device is not None:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    originals = {id(getattr(tensor, "values_on_cpu", tensor)): tensor for tensor in given}
    plain, named = tree_map_only(OnGpu, lambda tensor: tensor.values_on_cpu, (args, kwargs))
    result = operation(*plain, **named)
    if leaves_it:
        return result

    def wrap(values):
        if (tensor := originals.get(id(values))) is None or not operation._schema.is_mutable:
            return OnGpu(values)
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
            tensor.data = OnGpu(values)
        return tensor

    return tree_map_only(torch.Tensor, wrap, result)


def _refuse_a_mix(operation, args, kwargs):
    """CUDA takes a CPU's tensor only to copy it, as a scalar, or as an index into its own."""
    if operation.overloadpacket is aten.copy_:
        return
    if operation.overloadpacket in _INDEXING:
        args = args[0], *args[2:]
    if generator := kwargs.get("generator"):
        raise RuntimeError(f"{operation} has a generator for {generator.device}")
    for place, leaf in enumerate(tree_leaves((args, kwargs))):
        on_cpu = isinstance(leaf, torch.Tensor) and not isinstance(leaf, OnGpu)
        if on_cpu and (leaf.ndim or (place == 0 and operation._schema.is_mutable)):
            raise RuntimeError(f"{operation} has tensors on two devices")


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` fills a device's tensor by this, with `__torch_dispatch__` turned off."""
    target.values_on_cpu.copy_(source)
    return target


def install():
    """Returns the device."""
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    install.library = torch.library.Library("_", "IMPL")  # Its fallback lasts as long as it does.
    install.library.fallback(_compute, "PrivateUse1")
    torch.library.impl("aten::_copy_from", "PrivateUse1", _copy_from)
    return torch.device(NAME, 0)
