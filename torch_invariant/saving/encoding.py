"""Turns a model into JSON and arrays, and back. Each value that JSON lacks is a one-key dictionary ``{tag: ...}``."""

import re
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import sklearn
import torch
from torch import Tensor

from ..groups.group import Group
from .names import FUNCTIONS, STATEFUL, known_classes, optional_class, user_name

# Made again when they are needed.
_CACHES = {"prediction_strategy", "_inv"}
# A file may hold further arguments for these, which have no effect.
_OF_COLUMNS_ALONE = {"groups.Symmetric", "groups.Cyclic", "groups.Dihedral", "groups.SignedPermutations"}
# An attribute of this name would hide the method, and so have loading call whatever the file put there.
_CALLED_ON_LOADING = {"_register_load_state_dict_pre_hook", "_load_state_hook_ignore_shapes"}
_REQUESTS = "_metadata_request"  # scikit-learn's routing, which a file holds as plain dictionaries
_LEFT_OUT = {"_load_state_dict_pre_hooks", "_memoize_cache"}


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._names = {kind: name for name, kind in reversed(known_classes().items())}
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object too, so that its id stays its own

    def encode(self, value: Any, place: str) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Size):
            return {"size": list(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        if type(value) in (list, tuple, set):
            return {type(value).__name__: [self.encode(item, place) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[self.encode(k, place), self.encode(v, f"{place}.{k}")] for k, v in value.items()]}
        if isinstance(value, np.ndarray):
            return {"objects": self.encode(value.tolist(), place)} if value.dtype == object else self._array(value)
        if isinstance(value, Group):
            return {"group": [self._name(value), self.encode(value.arguments, place)]}
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"function": name}
        return self._shared(value, place)

    def _shared(self, value: Any, place: str) -> Any:
        """Tensors and objects are written once, so that those which two parts share stay shared."""
        if id(value) in self._seen:
            return {"again": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Tensor):
            array = self._array(value.numpy(force=True))
            return (
                {"parameter": [array, value.requires_grad]} if type(value) is torch.nn.Parameter else {"tensor": array}
            )
        if type(value) not in self._names and not isinstance(value, STATEFUL) and not hasattr(value, "get_params"):
            raise TypeError(
                f"Cannot save {place}: a file holds no code, and this is a {type(value).__name__}. Make it a "
                "torch.nn.Module, or keep model.state_dict() with torch.save."
            )
        state = {name: self.encode(item, f"{place}.{name}") for name, item in _state(value, place).items()}
        return {"object": [self._name(value), state]}

    def _array(self, array: np.ndarray) -> Any:
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}

    def _name(self, value: Any) -> str:
        return self._names.get(type(value), user_name(type(value)))


class UnknownClassError(LookupError):
    pass


class Decoder:
    def __init__(self, arrays: list[np.ndarray], classes: Iterable[type]) -> None:
        self._arrays = arrays
        self._classes = known_classes() | {user_name(kind): kind for kind in classes}
        self._seen: list[Any] = []

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "size":
                return torch.Size(content)
            case "dtype":
                return {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}[
                    f"torch.{content}"
                ]
            case "device":
                return torch.device("cpu")
            case "list" | "tuple" | "set":
                return {"list": list, "tuple": tuple, "set": set}[tag](map(self.decode, content))
            case "dict":
                return {self.decode(key): self.decode(value) for key, value in content}
            case "objects":
                return np.array(self.decode(content), dtype=object)
            case "array":
                return self._arrays[content]
            case "function":
                return FUNCTIONS[content]
            case "group":
                return self._group(*content)
            case "again":
                return self._seen[content]
            case "tensor":
                return self._keep(torch.from_numpy(self.decode(content)))
            case "parameter":
                return self._keep(torch.nn.Parameter(torch.from_numpy(self.decode(content[0])), content[1]))
            case "object":
                return self._object(*content)
        raise ValueError(f"unknown tag {tag!r}")

    def _group(self, name: str, arguments: Any) -> Group:
        if not issubclass(kind := self._class(name), Group):
            raise ValueError(f"{name} is not a group")
        values = self.decode(arguments)[: 1 if name in _OF_COLUMNS_ALONE else None]
        if name.startswith("groups.") and name != "groups.from_sampler" and not _is_plain(values):
            raise ValueError(f"{name} is given an object, whose methods its constructor would call")
        return kind(*values)

    def _object(self, name: str, state: dict[str, Any]) -> Any:
        kind = self._class(name)
        if hidden := [key for key in state if key in _CALLED_ON_LOADING]:
            raise ValueError(f"it replaces the method {hidden[0]} of a {kind.__name__}")
        value = self._keep(object.__new__(kind))
        if isinstance(value, torch.nn.Module):
            vars(value).update(vars(torch.nn.Module()))
        attributes = {key: self.decode(item) for key, item in state.items()}
        _set_requests(value, attributes.pop(_REQUESTS, {}))
        vars(value).update(attributes)
        if isinstance(value, gpytorch.Module):
            value._register_load_state_dict_pre_hook(value._load_state_hook_ignore_shapes)
            # Through dict, since the file could put an object here with an items() of its own.
            for key, (prior, attribute) in dict.items(value._priors):
                value._priors[key] = prior, _Attribute(attribute).get, _Attribute(attribute).set
        return value

    def _class(self, name: str) -> Any:
        if (kind := self._classes.get(name) or optional_class(name)) is None:
            raise UnknownClassError(name.rpartition(".")[2])
        return kind

    def _keep(self, value: Any) -> Any:
        self._seen.append(value)
        return value


@dataclass(frozen=True)
class _Attribute:
    """How a prior reads and sets its hyperparameter."""

    name: str

    def get(self, module: gpytorch.Module) -> Tensor:
        return getattr(module, self.name)

    def set(self, module: gpytorch.Module, value: Tensor) -> None:
        module.initialize(**{self.name: value})


def _state(value: Any, place: str) -> dict[str, Any]:
    # What every module starts with is torch's own business, and changes between its versions.
    blank = vars(torch.nn.Module()) if isinstance(value, torch.nn.Module) else {}
    state = {
        name: None if name in _CACHES else item
        for name, item in (value.__getstate__() or {}).items()
        if name not in _LEFT_OUT and not (name in blank and item == blank[name])
    }
    if _REQUESTS in state:
        routing = value.get_metadata_routing()
        state[_REQUESTS] = {method: getattr(routing, method).requests for method in _routed_methods(value)}
    if isinstance(value, gpytorch.Module):
        state["_added_loss_terms"] = dict.fromkeys(value._added_loss_terms)
        state["_priors"] = {
            name: (prior, _attribute_read(value, read, f"{place}.{name}"))
            for name, (prior, read, _) in value._priors.items()
        }
    return state


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | Group)


def _routed_methods(estimator: Any) -> list[str]:
    """The methods for which scikit-learn has given the estimator a ``set_..._request``."""
    return [match[1] for name in dir(type(estimator)) if (match := re.fullmatch(r"set_(\w+)_request", name))]


def _set_requests(estimator: Any, requests: dict[str, dict[str, Any]]) -> None:
    for method in _routed_methods(estimator) if requests else ():
        with sklearn.config_context(enable_metadata_routing=True):
            getattr(estimator, f"set_{method}_request")(**requests.get(method, {}))


def _attribute_read(module: gpytorch.Module, read: Any, place: str) -> str:
    """The hyperparameter that a prior's closure returns, found on a copy in which no two are equal."""
    own = dict(module.named_parameters(recurse=False))
    generator = torch.Generator().manual_seed(0)
    probe = deepcopy(module)
    for parameter in probe.parameters():
        parameter.data += torch.rand(parameter.shape, generator=generator, device="cpu").to(parameter)
    for name in (*(name.removeprefix("raw_") for name in own), *own):
        if hasattr(probe, name) and torch.equal(getattr(probe, name), read(probe)):
            return name
    raise TypeError(
        f"Cannot save {place}: a file holds no code, and this prior is on a function of a hyperparameter. Put it "
        "on the hyperparameter itself, or keep model.state_dict() with torch.save."
    )
