"""Names the state in a saved AdamW, which knows its parameters only by number."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.exchange.layout import Layout, from_hf, their_names
from raytrainer.model.exchange.nanogpt_vocabulary import Vocabulary

_MOMENTS = ("exp_avg", "exp_avg_sq")


def adamw_state(
    saved: Mapping[str, Any],
    parameters: Mapping[str, Tensor],
    layout: Layout,
    arch: Architecture,
    vocabulary: Vocabulary,
) -> dict[str, Tensor]:
    """`NAME/exp_avg`, `NAME/exp_avg_sq` and `NAME/step`, under our names."""
    slots = _by_name(saved, parameters)
    state: dict[str, Tensor] = {}
    for moment in _MOMENTS:
        theirs = vocabulary.fit({name: slot[moment] for name, slot in slots.items()})
        for name, tensor in from_hf(layout, arch, theirs).items():
            step = slots.get(their_names(layout, name)[0], {}).get("step", 0)
            state |= {f"{name}/{moment}": tensor, f"{name}/step": torch.tensor(float(step))}
    return state


def _by_name(saved: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The first usual grouping under which every count and shape agrees."""
    try:
        groups = [[saved["state"][key] for key in group["params"]] for group in saved["param_groups"]]
        shapes = [[slot["exp_avg_sq"].shape for slot in group] for group in groups if group]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            "its optimizer is not an AdamW that has taken a step; set init.optimizer false"
        ) from None
    for grouping in _usual_groupings(parameters):
        if shapes == [[parameters[name].shape for name in group] for group in grouping]:
            names = (name for group in grouping for name in group)
            return dict(zip(names, (slot for group in groups for slot in group), strict=True))
    raise UserError("its optimizer groups the parameters in an unknown way; set init.optimizer false")


def _usual_groupings(parameters: Mapping[str, Tensor]) -> Iterator[list[list[str]]]:
    yield [list(parameters)]
    matrices = {name for name, tensor in parameters.items() if tensor.ndim == 2}
    linear = matrices - {"transformer.wte.weight", "transformer.wpe.weight"}
    # nanoGPT decays all matrices. Its first releases, like minGPT, spared the tables and sorted by name.
    for names, decayed in ((list(parameters), matrices), (sorted(parameters), linear)):
        groups = [[name for name in names if (name in decayed) == wanted] for wanted in (True, False)]
        yield groups
        yield groups[::-1]
