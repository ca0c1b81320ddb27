"""What `sample`, the Python API and the server ask of a task whose output is sound."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raytrainer.errors import UserError
from raytrainer.tasks.base import Prompt, Task, Token

if TYPE_CHECKING:  # so that text never waits for an audio library
    from raytrainer.audio.io import AudioSource
    from raytrainer.audio.sound import Sound
    from raytrainer.tokenizers.codec import Codec


class SteeringError(UserError):
    """Tags or guidance that a model cannot follow. `option` names the one at fault."""

    def __init__(self, message: str, option: str = "tags") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class SoundRequest:
    """What a user asks of a model that makes sound."""

    source: "AudioSource | None" = None
    """An audio file, or a `.npy` file of codes."""
    seconds: float | None = None
    """How much to generate. With neither this nor `max_tokens`, the task decides."""
    max_tokens: int | None = None
    max_source_seconds: float | None = None
    """A longer source must be refused, without being read to its end."""
    max_seconds: float | None = None
    """The most that the task may choose to add, where the request leaves the length to it."""
    tags: str | Sequence[str] = ()
    scales: Mapping[str, float] = field(default_factory=dict)
    """Values for any of the task's `scales`."""


class SoundTask(Task):
    """A task whose output is sound, as `sample`, the Python API and the server need it."""

    @property
    def tags(self) -> Sequence[str]:
        """Those that a request may steer by."""
        return ()

    @property
    def scales(self) -> Sequence[str]:
        """The kinds of guidance that this model has, as keys of the section `sample`."""
        return ("guidance",) if self.tags else ()

    @property
    @abstractmethod
    def output_codec(self) -> "Codec | None":
        """What turns the generated codes into sound, if that is known."""

    @abstractmethod
    def sound_prompt(self, request: SoundRequest) -> Prompt:
        """Raises `UserError` for a request that this model cannot meet."""

    @abstractmethod
    def sound(self, prompt: Prompt, generated: Sequence[Token]) -> "Sound":
        """All that the user gets for a prompt of `sound_prompt` or `sample_prompts`."""

    def render(self, prompt: Prompt, generated: Sequence[Token]) -> tuple[str, dict[str, bytes]]:
        sound = self.sound(prompt, generated)
        if sound.codec is None:
            return f"{len(sound.codes):,} frames of codes", {".npy": sound.file("codes.npy")}
        files = {".wav": sound.file("sound.wav"), ".png": sound.spectrogram()}
        return f"{len(sound.samples) / sound.sample_rate:.1f} seconds of sound", files
