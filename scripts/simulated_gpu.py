"""A stand-in for a CUDA device, which computes on the CPU and keeps CUDA's rules about where
tensors live.

The `meta` device has no values, so it cannot run a whole job. Here a tensor is "on the GPU" if its
storage is marked. It also counts the kernels that a card would launch, and the times that the host
would wait for one.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchcrowd import devices

GPU = torch.device("cuda", 0)
PLACEMENT = {"device": GPU, "is_cuda": True, "is_cpu": False}
# A GPU tensor takes indices from the CPU.
INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
ACROSS_DEVICES = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to")
SHAPED_LIKE = ("view_as", "expand_as", "reshape_as")  # these read only the other tensor's shape
MAY_SHARE_MEMORY = ("to", "cpu", "cuda", "type_as", "as_tensor", "asarray", "sparse_csr_tensor")
HOST_ONLY = ("numpy", "__array__")
PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "einsum")
# These hand a value to the host, give a result whose size depends on the values, or check a
# solver's status.
WAITING = (
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount"),
    *("linalg_cholesky", "linalg_eigh", "linalg_inv", "linalg_solve", "linalg_svd"),
)
ALLOCATING = ("empty", "empty_like", "new_empty")


def holder(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def on_gpu(tensor):
    return getattr(holder(tensor), "on_gpu", False)


def tensors_in(tree):
    if isinstance(tree, list | tuple):
        return [tensor for part in tree for tensor in tensors_in(part)]
    return [tree] if isinstance(tree, Tensor) else []


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.launches = self.waits = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if name == "__get__" and function.__self__.__name__ in PLACEMENT and on_gpu(arguments[0]):
            return PLACEMENT[function.__self__.__name__]
        keywords.pop("pin_memory", None)
        if name in ACROSS_DEVICES or name in SHAPED_LIKE:
            self.launches += name == "copy_" and any(map(on_gpu, tensors_in(arguments)))
            return function(*arguments, **keywords)
        arguments, wanted = self._destination(function, arguments, keywords)
        given = tensors_in([*arguments, *keywords.values()])
        if not (moved := wanted is not None) and (wanted := any(map(on_gpu, given))):
            self._check(name, arguments, given)
        result = function(*arguments, **keywords)
        if (
            moved
            and isinstance(result, Tensor)
            and on_gpu(result) != wanted
            and name in MAY_SHARE_MEMORY
        ):
            result = result.clone()
        if wanted or any(map(on_gpu, given)):
            self._count(
                name,
                arguments,
                given,
                result,
                crosses=moved and any(on_gpu(each) != wanted for each in given),
            )
        if wanted:
            for tensor in tensors_in(result):
                if moved or not any(holder(each) is holder(tensor) for each in given):
                    holder(tensor).on_gpu = True
        return result

    def _count(self, name, arguments, given, result, *, crosses):
        """A view launches nothing.

        A copy between the host and the card waits, unless its memory is pinned.
        """
        fresh = any(
            not any(holder(each) is holder(tensor) for each in given)
            for tensor in tensors_in(result)
        )
        in_place = (
            name == "__setitem__"
            or name.startswith("__i")
            or (name.endswith("_") and not name.endswith("__"))
        )
        self.launches += (fresh or in_place) and name not in ALLOCATING
        masked = name in INDEXING and any(
            index.dtype == torch.bool for index in tensors_in(arguments[1])
        )
        uploads = name in ("tensor", "as_tensor", "new_tensor") and fresh
        self.waits += name in WAITING or masked or crosses or uploads

    def _destination(self, function, arguments, keywords):
        """The arguments with the CPU as their device, and whether the call named the GPU; None if
        it named neither.
        """
        name, device = function.__name__, keywords.get("device")
        if name in ("cpu", "cuda"):
            return arguments, name == "cuda"
        if name in ("to", "type_as") and len(arguments) > 1 and isinstance(arguments[1], Tensor):
            return arguments, on_gpu(arguments[1])
        if name == "to" and len(arguments) > 1 and isinstance(arguments[1], str | torch.device):
            return (arguments[0], "cpu", *arguments[2:]), torch.device(arguments[1]).type == "cuda"
        if device is None and function in torch.utils._device._device_constructors():
            device = torch.utils._device.CURRENT_DEVICE
        if device is None:
            return arguments, on_gpu(arguments[0]) if name == "new_tensor" else None
        keywords["device"] = "cpu"
        return arguments, torch.device(device).type == "cuda"

    def _check(self, name, arguments, given):
        if name in HOST_ONLY:
            raise TypeError("A tensor on the GPU cannot become a NumPy array.")
        if name in PRODUCTS and not all(
            each.is_floating_point() or each.is_complex() for each in given
        ):
            raise RuntimeError(f"CUDA has no {name} of integers.")
        if name in INDEXING:
            if not on_gpu(arguments[0]) and any(
                on_gpu(index) and index.ndim for index in tensors_in(arguments[1])
            ):
                raise RuntimeError("A tensor on the CPU is indexed from the GPU.")
            copies = not any(index.ndim for index in tensors_in(arguments[1]))
            given = [] if copies else tensors_in((arguments[0], arguments[2:]))
        # WavLM passes an empty placeholder that is never read.
        if name == "multi_head_attention_forward":
            given = [each for each in given if each.numel()]
        changes_host = (
            name.endswith("_") and not name.endswith("__") and given and not on_gpu(given[0])
        )
        if any(map(on_gpu, given)) and (
            changes_host or any(each.ndim and not on_gpu(each) for each in given)
        ):
            raise RuntimeError(f"{name} got tensors on both the GPU and the CPU.")


@contextmanager
def simulated_gpu():
    """Yields the `SimulatedGpu`. It has no Triton, whose kernel has tests of its own."""
    mode = SimulatedGpu()
    answers = {
        "torch.cuda.device_count": 1,
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_name": "simulated",
        "torch.cuda.get_device_capability": (8, 9),
        "torch.cuda.mem_get_info": (2**31, 2**31),
        "torch.cuda.memory_stats_as_nested_dict": defaultdict(lambda: {"all": {"current": 0}}),
        "torch.cuda.is_initialized": False,
        "torch.cuda.device": mode,  # a thread that selects the GPU must follow its rules too
        "torchcrowd.dtw.kernels.dispatch.triton_kernels": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, new=lambda *_, answer=answer: answer))
        for user in ("torchcrowd.devices", "torchcrowd.runs.runner"):
            stack.enter_context(mock.patch(f"{user}.gpu_allocations", new=lambda: mode.launches))
        stack.callback(devices.gpu_fault.cache_clear)
        devices.gpu_fault.cache_clear()
        yield stack.enter_context(mode)


@contextmanager
def some_gpu():
    """The real one if there is any. The stand-in fails if nothing was computed on it."""
    if torch.cuda.is_available():
        yield GPU
        return
    with simulated_gpu() as mode:
        yield GPU
    assert mode.launches
