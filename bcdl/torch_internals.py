"""All that bcdl takes from torch's private names. When a new torch breaks one, it is here."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

BatchNorm = _BatchNorm  # of any number of axes, lazy or synchronised
AttentionProjection = NonDynamicallyQuantizableLinear
COMPILED = "_orig_mod"  # the child in which torch.compile keeps its module

# One call each, where public ones take a call for every tensor or check their arguments anew.
flatten_tensors, unflatten_tensors = _flatten_dense_tensors, _unflatten_dense_tensors
foreach_add_, fused_adamw_ = torch._foreach_add_, torch._fused_adamw_


class Intercept(TorchFunctionMode):
    """Inside, each call of a torch function becomes `handler(function, args, kwargs)`."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class Dispatch(TorchDispatchMode):
    """`Intercept`, for the few ATen operators that those functions come down to."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class Hollow(Tensor):
    """A tensor without memory. Each ATen op on it goes to `dispatch`, below autograd."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, layout: Tensor, device: torch.device) -> Self:
        place = layout.shape, layout.stride(), layout.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *place, dtype=layout.dtype, device=device)

    @classmethod
    def dispatch(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch.no_grad():
            return cls.dispatch(op, args, kwargs or {})


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an ATen op changes in place."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    names = (each.name for each in parameters if each.alias_info and each.alias_info.is_write)
    return tensor_leaves([given.get(name) for name in names])


def map_leaves(kind: type, change: Callable[[Any], Any], nested: Any) -> Any:
    return tree_map_only(kind, change, nested)


def tensor_leaves(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def margins_of(conv: nn.Conv1d | nn.Conv2d) -> tuple[int, ...]:
    """Its padding as `F.pad` takes it."""
    return tuple(conv._reversed_padding_repeated_twice)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def default_arguments(op: Any) -> dict[str, Any]:
    """Each parameter of an ATen operator, in order, with its default."""
    return {parameter.name: parameter.default_value for parameter in op._schema.arguments}


def drop_guards(exported: torch.export.ExportedProgram) -> None:
    """torch 2.9 cannot run traced guards on *inputs. Loading derives those of shapes again."""
    exported._guards_code = []


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """`setattr` that also puts a computed tensor in a parameter's place, as `functional_call` does
    for the length of one call."""
    if name in module._parameters:
        module._parameters[name] = tensor  # type: ignore[assignment]
    else:
        setattr(module, name, tensor)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Unlike a hook's handle, this works on a copy of the module."""
    for key in [key for key, held in module._forward_pre_hooks.items() if held is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)
