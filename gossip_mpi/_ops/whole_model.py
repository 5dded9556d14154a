"""Gives all ranks the same start in the parts of a model that its optimizer does not hold.

Ranks that are seeded by rank draw different frozen layers, under which their trained layers have no
useful mean. An optimizer gets only parameters, and torch offers no way from a parameter to its
module. So this file searches the heap for modules once, and hears of later ones by torch's hooks.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakIdKeyDictionary

from gossip_mpi._job import runtime
from gossip_mpi._ops import averaging, data_weights, mean_model, replicas

# The parameters whose models have had their common start. Since then each rank has its own work.
_started = WeakIdKeyDictionary()


@runtime.across_replicas()
def share_the_rest(params: Sequence[Tensor], what: str) -> None:
    """Gives all ranks rank 0's values of the other tensors of these parameters' models.

    Every rank calls it. Tensors that not all ranks have alike stay as they are, and so do all of a
    model that an earlier optimizer has held. Of those that are equal only a digest is sent.
    """
    rest = {} if any(param in _started for param in params) else _others_of_models_with(params)
    layouts = {name: averaging.layout_of([("", tensor)]) for name, tensor in rest.items()}
    if alike := [rest[name] for name in averaging.alike_everywhere(layouts, what)]:
        averaging.broadcast_in_place(averaging.differing(alike, what), 0, what)
    for param in params:
        _started[param] = True


def models_with(params: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of these parameters."""
    return _outermost_modules_with({id(param): place for place, param in enumerate(params)})


def frozen_numbers(params: Sequence[Tensor]) -> int:
    """How many weights of these parameters' models nobody trains."""
    frozen = {p for model in models_with(params) for p in model.parameters() if not p.requires_grad}
    return sum(map(Tensor.numel, frozen))


def have_embeddings(params: Sequence[Tensor]) -> bool:
    """Whether these parameters' models look up tokens, as language models do."""
    modules = (module for model in models_with(params) for module in model.modules())
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules)


def _others_of_models_with(params: Sequence[Tensor]) -> dict[str, Tensor]:
    """By a name that is the same on all ranks: the path from one of `params` to the tensor."""
    places = {id(param): place for place, param in enumerate(params)}
    found: dict[str, Tensor] = {}
    for model in _outermost_modules_with(places):
        named = dict(model.named_parameters())
        if any(id(p) not in places and data_weights.is_declared(p) for p in named.values()):
            continue
        place, anchor = min((places[id(p)], name) for name, p in named.items() if id(p) in places)
        rules = mean_model.rules(model)
        for name, tensor in (named | dict(model.named_buffers())).items():
            shared = rules.get(tensor) in (None, mean_model.Rule.FIRST) or replicas.is_sharded(
                tensor
            )
            if shared and id(tensor) not in places:
                found[f"{place} {anchor} {name}".replace("_orig_mod.", "")] = replicas.local(tensor)
    return found


def _outermost_modules_with(ids: dict[int, int]) -> list[nn.Module]:
    modules = {key: module for key, module in _all_modules().items() if "_modules" in vars(module)}
    parents: dict[int, list[int]] = {}
    for key, module in modules.items():
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(key)
    reached = [
        k for k, m in modules.items() if not ids.keys().isdisjoint(map(id, m._parameters.values()))
    ]
    seen = set(reached)
    for key in reached:
        reached += [parent for parent in parents.get(key, ()) if parent not in seen]
        seen.update(parents.get(key, ()))
    return [modules[key] for key in seen if key not in parents]


@functools.cache
def _all_modules() -> weakref.WeakValueDictionary[int, nn.Module]:
    found = {id(item): item for item in gc.get_objects() if issubclass(type(item), nn.Module)}
    modules = weakref.WeakValueDictionary(found)

    def is_new(member: Any) -> bool:
        return isinstance(member, nn.Module) and id(member) not in modules

    def note(module: nn.Module, _name: str, member: Any) -> None:
        # A member that was copied or unpickled has called no hook.
        for each in (module, *(member.modules() if is_new(member) else ())):
            modules[id(each)] = each

    hooks.register_module_module_registration_hook(note)
    hooks.register_module_parameter_registration_hook(note)
    return modules
