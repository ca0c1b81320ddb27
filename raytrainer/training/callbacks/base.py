"""The interface of a callback, and the list that calls several as one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raytrainer.errors import UserError

if TYPE_CHECKING:
    from raytrainer.training.trainer import Trainer


class Callback:
    """Hooks into the training loop. Override any of the methods, and pass an instance to `raytrainer.train`.

    Each worker has a copy, and calls it at the same steps with the same metrics. Guard what should happen
    once, such as writing a file, with `trainer.is_main`.
    """

    def on_start(self, trainer: "Trainer") -> None:
        """Called before a process's first step, so again after every resume. Any state is loaded by then."""

    def on_ready(self, trainer: "Trainer") -> None:
        """Called before the steps that follow a start or a rollback, once their checkpoint is being saved."""

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Called after every step, with `step`, `train/loss`, `optim/lr` and `optim/grad_norm`."""

    def on_eval(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Called after every validation, that of step 0 too, with `step` and the `val/*` metrics."""

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called before a regular line of metrics is written. It may add to `metrics`."""

    def on_end(self, trainer: "Trainer") -> None:
        """Called when the run finishes or stops, but not when it fails."""

    def state_dict(self) -> dict[str, Any]:
        """What to remember across a resume, as JSON values. Every checkpoint holds rank 0's."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, on a resume or a rollback."""


class CallbackList(Callback):
    """Calls several callbacks in order, and stores each one's state under the name of its class."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks: dict[str, Callback] = {}
        self._unclaimed: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise UserError(f"callbacks takes instances of raytrainer.Callback, not {callback!r}")
            kind = type(callback)
            is_built_in = kind.__module__.startswith(f"{__package__}.")
            name = f"raytrainer.{kind.__name__}" if is_built_in else kind.__name__
            seen[name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback

    def on_start(self, trainer: "Trainer") -> None:
        for callback in self._callbacks.values():
            callback.on_start(trainer)

    def on_ready(self, trainer: "Trainer") -> None:
        for callback in self._callbacks.values():
            callback.on_ready(trainer)

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        for callback in self._callbacks.values():
            callback.on_step(trainer, metrics)

    def on_eval(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        for callback in self._callbacks.values():
            callback.on_eval(trainer, metrics)

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        for callback in self._callbacks.values():
            callback.on_log(trainer, metrics)

    def on_end(self, trainer: "Trainer") -> None:
        for callback in self._callbacks.values():
            callback.on_end(trainer)

    def state_dict(self) -> dict[str, Any]:
        """A deep copy, since a checkpoint is written while the callbacks go on."""
        states = dict(self._unclaimed)
        for name, callback in self._callbacks.items():
            if state := callback.state_dict():
                try:
                    states[name] = json.loads(json.dumps(state))
                except (TypeError, ValueError) as error:
                    raise UserError(
                        f"{name}.state_dict() must give JSON values ({error}); convert a tensor with tolist()"
                    ) from None
        return states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state of a callback that is not in the list is kept, for a later resume that has it."""
        self._unclaimed = {name: own for name, own in state.items() if name not in self._callbacks}
        for name, callback in self._callbacks.items():
            if name in state:
                callback.load_state_dict(state[name])

    def absent(self) -> list[str]:
        """The callbacks whose state was loaded, but which are not in the list."""
        return list(self._unclaimed)
