"""Mimi, EnCodec and DAC: pretrained neural codecs with residual codebooks, through transformers.

A network runs as a chain of stages, each of which turns a stream of (channels, time) pieces into another.
Convolutions get overlapping pieces, and a transformer or an LSTM keeps its state from piece to piece.
So memory does not grow with a recording's length, and the result is that of the whole recording.
"""

import dataclasses
import functools
import json
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.errors import UserError
from raytrainer.storage.formats import checksum
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.codec import Codec, CodecLayout

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_SETTINGS, _STORED_CONFIG, _STORED_WEIGHTS = "codec.json", "codec.config.json", "codec.safetensors"
_PIECE_S = 5

Stage = Callable[[Iterable[Tensor]], Iterator[Tensor]]


@dataclass(frozen=True)
class PublishedFiles:
    """A model's two files, byte for byte as they were published."""

    config: bytes
    weights: bytes = field(compare=False, repr=False)
    digest: str
    """The checksum of `weights`, which are too large to hash or compare again and again."""

    @classmethod
    def of(cls, config: bytes, weights: bytes) -> Self:
        return cls(config, weights, checksum(weights))


@dataclass(frozen=True)
class PretrainedSettings:
    """What training needs to know of a codec, so that only sound needs transformers."""

    sample_rate: int
    group_samples: int
    codebook_size: int
    codebooks: int


class PretrainedCodec(Codec):
    """The base of codecs that transformers runs. A group is one frame, with a code from each codebook."""

    gains_from_gpu = True
    usual_codebooks: ClassVar[int] = 8

    def __init__(self, published: PublishedFiles, settings: PretrainedSettings) -> None:
        self.published, self.settings = published, settings
        self.sample_rate, self.group_samples = settings.sample_rate, settings.group_samples
        self.layout = CodecLayout((1,) * settings.codebooks, settings.codebook_size)
        self.piece_groups = math.ceil(_PIECE_S * self.groups_per_second)
        self._device = "cpu"

    @classmethod
    def open(cls, folder: Path, name: str, codebooks: int | None = None) -> Self:
        """Read a folder in transformers' format, which messages call `name`."""
        _require_transformers(cls.kind)
        try:
            published = PublishedFiles.of((folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes())
        except OSError as error:
            raise UserError(f"cannot read {error.filename} ({error.strerror}); {name} needs it") from None
        config = _config(published)
        if config.to_dict().get("audio_channels", 1) != 1 or config.to_dict().get("normalize"):
            raise UserError(f"{name} takes stereo, or keeps a scale beside its codes; choose a mono model")
        group_samples, most = cls._shape(config)
        if codebooks is not None and not 1 <= codebooks <= most:
            raise UserError(f"{name} has {most} codebooks, so ask for 1 to {most}, not {codebooks}")
        count = codebooks or min(cls.usual_codebooks, most)
        return cls(
            published, PretrainedSettings(config.sampling_rate, group_samples, config.codebook_size, count)
        )

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        published = PublishedFiles.of(files[_STORED_CONFIG], files[_STORED_WEIGHTS])
        return cls(published, PretrainedSettings(**json.loads(files[_SETTINGS])))

    def files(self) -> dict[str, bytes]:
        return {
            _SETTINGS: json.dumps(dataclasses.asdict(self.settings)).encode(),
            _STORED_CONFIG: self.published.config,
            _STORED_WEIGHTS: self.published.weights,
        }

    def checksums(self) -> dict[str, str]:
        small = {name: content for name, content in self.files().items() if name != _STORED_WEIGHTS}
        return {name: checksum(content) for name, content in small.items()} | {
            _STORED_WEIGHTS: self.published.digest
        }

    @property
    def alias(self) -> str:
        return f"{self.kind}:{self.settings.codebooks}"

    def first_levels(self, count: int) -> Self:
        codec = type(self)(self.published, dataclasses.replace(self.settings, codebooks=count))
        codec.target_lufs = self.target_lufs
        return codec.to(self._device)

    def with_weights(self) -> Self:
        _require_transformers(self.kind)
        return self

    def to(self, device: str) -> Self:
        self._device = device
        return self

    @property
    def model(self) -> Any:
        """The transformers model. Codecs with the same weights share it."""
        return _load(self.with_weights().published, self._device)

    def code_vectors(self) -> np.ndarray:
        """What each code adds to the decoder's input."""
        codes = torch.arange(self.layout.codebook_size, device=self._device)[None]
        vectors = [self._dequantize(level, codes)[0].T for level in range(self.layout.levels)]
        return torch.stack(vectors).cpu().numpy()

    def encode(self, sound: np.ndarray | Iterable[np.ndarray]) -> np.ndarray:
        pieces = self._whole_groups([sound] if isinstance(sound, np.ndarray) else sound)
        codes = [piece.T.cpu().numpy() for piece in _through(self._encoder(self.model), pieces)]
        return np.concatenate([np.empty((0, self.layout.levels), np.int32), *codes], dtype=np.int32)

    def decode_stream(self, codes: np.ndarray, *, seed: int = 0) -> Iterator[np.ndarray]:
        self.layout.check_codes(codes)
        latents = (
            sum(self._dequantize(level, row[None])[0] for level, row in enumerate(piece))
            for piece in torch.tensor(codes.T, dtype=torch.long, device=self._device).split(
                self.piece_groups, 1
            )
            if piece.numel()
        )
        for piece in _through(self._decoder(self.model), latents):
            yield piece[0].cpu().numpy()

    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        return self.encode(sound)

    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        return self.decode(codes)

    @staticmethod
    @abstractmethod
    def _shape(config: Any) -> tuple[int, int]:
        """The samples of a frame, and the number of codebooks."""

    @abstractmethod
    def _encoder(self, model: Any) -> list[Stage]:
        """From sound to (codebooks, frames) codes."""

    @abstractmethod
    def _dequantize(self, level: int, codes: Tensor) -> Tensor:
        """One codebook's part (1, channels, frames) of the decoder's input, from (1, frames) codes."""

    @abstractmethod
    def _decoder(self, model: Any) -> list[Stage]:
        """From the sum of those parts to sound."""

    def _whole_groups(self, pieces: Iterable[np.ndarray]) -> Iterator[Tensor]:
        samples = 0
        for piece in pieces:
            samples += len(piece)
            yield torch.tensor(piece, dtype=torch.float32, device=self._device)[None]
        yield torch.zeros(1, -samples % self.group_samples, device=self._device)

    def _convolved(self, layers: Iterable[nn.Module], per_group: int, causal: bool) -> Stage:
        """A stage for convolutions whose input has `per_group` steps for each group."""
        network = nn.Sequential(*layers)
        reach, stride = _receptive_field(network)
        before = per_group * math.ceil(reach / per_group)
        after, size = 0 if causal else before, per_group * self.piece_groups

        def run(held: Tensor, start: int, stop: int) -> Tensor:
            output = network(held[None, :, : stop + after])[0]
            # A transposed convolution of odd stride ends a few samples early.
            output = F.pad(output, (0, max(0, int(stop / stride) - output.shape[1])))
            return output[:, int(start / stride) : int(stop / stride)]

        def stage(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
            held, start = torch.empty(0, device=self._device), 0
            for piece in pieces:
                held = torch.cat([held, piece], -1)
                while held.shape[-1] >= (stop := start + size) + after:
                    yield run(held, start, stop)
                    start = min(before, stop)
                    held = held[:, stop - start :]
            if held.shape[-1] > start:
                yield run(held, start, held.shape[-1])

        return stage


class MimiCodec(PretrainedCodec):
    """Kyutai's Mimi: causal convolutions around a transformer, at 12.5 frames a second."""

    kind = "mimi"
    preset = "music-small"

    @staticmethod
    def _shape(config: Any) -> tuple[int, int]:
        return round(config.sampling_rate / config.frame_rate), config.num_quantizers

    def _encoder(self, model: Any) -> list[Stage]:
        encoder, causal, levels = model.encoder, model.config.use_causal_conv, self.layout.levels
        return [
            self._convolved([encoder.encoder_seanet], self.group_samples, causal),
            _attending(encoder.encoder_transformer),
            self._convolved([encoder.downsample], encoder.downsample.conv.stride[0], causal),
            _each(lambda latents: model.quantizer.encode(latents, levels).transpose(0, 1)),
        ]

    def _dequantize(self, level: int, codes: Tensor) -> Tensor:
        split = self.model.quantizer
        part = split.semantic_residual_vector_quantizer
        if level >= split.num_semantic_quantizers:
            part, level = split.acoustic_residual_vector_quantizer, level - split.num_semantic_quantizers
        return (part.output_proj or nn.Identity())(part.layers[level].decode(codes))

    def _decoder(self, model: Any) -> list[Stage]:
        decoder, causal = model.decoder, model.config.use_causal_conv
        return [
            self._convolved([decoder.upsample], 1, causal),
            _attending(decoder.decoder_transformer),
            self._convolved([decoder.decoder_seanet], decoder.upsample.conv.stride[0], causal),
        ]


class EncodecCodec(PretrainedCodec):
    """Meta's EnCodec: convolutions around an LSTM."""

    kind = "encodec"

    @staticmethod
    def _shape(config: Any) -> tuple[int, int]:
        return config.hop_length, config.num_quantizers

    def _encoder(self, model: Any) -> list[Stage]:
        stages = self._around_lstm(model.encoder.layers, self.group_samples, model.config.use_causal_conv)
        return [
            *stages,
            _each(lambda latents: model.quantizer.encode(latents)[: self.layout.levels, 0][None]),
        ]

    def _dequantize(self, level: int, codes: Tensor) -> Tensor:
        return self.model.quantizer.layers[level].decode(codes)

    def _decoder(self, model: Any) -> list[Stage]:
        return self._around_lstm(model.decoder.layers, 1, model.config.use_causal_conv)

    def _around_lstm(self, layers: nn.ModuleList, per_group: int, causal: bool) -> list[Stage]:
        at = next(index for index, layer in enumerate(layers) if hasattr(layer, "lstm"))
        return [
            self._convolved(list(layers)[:at], per_group, causal),
            _recurrent(layers[at].get_submodule("lstm")),
            self._convolved(list(layers)[at + 1 :], 1, causal),
        ]


class DacCodec(PretrainedCodec):
    """The Descript Audio Codec: convolutions alone."""

    kind = "dac"
    usual_codebooks = 9

    @staticmethod
    def _shape(config: Any) -> tuple[int, int]:
        return math.prod(config.downsampling_ratios), config.n_codebooks

    def _encoder(self, model: Any) -> list[Stage]:
        return [
            self._convolved([model.encoder], self.group_samples, causal=False),
            _each(lambda latents: model.quantizer(latents, self.layout.levels)[1]),
        ]

    def _dequantize(self, level: int, codes: Tensor) -> Tensor:
        quantizer = self.model.quantizer.quantizers[level]
        return quantizer.out_proj(quantizer.codebook(codes).transpose(1, 2))

    def _decoder(self, model: Any) -> list[Stage]:
        return [self._convolved([model.decoder], 1, causal=False)]


FAMILIES = {family.kind: family for family in (MimiCodec, EncodecCodec, DacCodec)}
"""By the `model_type` of their config."""


def fetch_codec(repo: HubRepo, files: Sequence[str]) -> Path:
    try:
        return repo.fetch(files)
    except UserError as error:
        raise UserError(
            f"cannot fetch the codec {repo}: {error}; name a folder that holds it, "
            "or use the built-in codec, mel, which needs no download"
        ) from None


def _through(stages: Iterable[Stage], pieces: Iterable[Any]) -> Iterable[Tensor]:
    return functools.reduce(lambda stream, stage: stage(stream), stages, pieces)


def _each(function: Callable[[Tensor], Tensor]) -> Stage:
    """A stage for a function of batches that treats each frame by itself."""
    return lambda pieces: (function(piece[None])[0] for piece in pieces)


def _attending(transformer: nn.Module) -> Stage:
    def stage(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        cache = None
        for piece in pieces:
            output = transformer(piece.T[None], cache=cache, use_cache=True)
            cache = output.cache
            yield output.last_hidden_state[0].T

    return stage


def _recurrent(lstm: nn.Module) -> Stage:
    def stage(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        state = None
        for piece in pieces:
            output, state = lstm(piece.T, state)
            yield piece + output.T

    return stage


def _receptive_field(network: nn.Module) -> tuple[Fraction, Fraction]:
    """How far an output of some convolutions reaches, and how far apart two are, both in input steps."""
    reach, stride = Fraction(0), Fraction(1)
    for layer in network.modules():
        if isinstance(layer, nn.ConvTranspose1d):
            stride /= layer.stride[0]
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            reach += (layer.kernel_size[0] - 1) * layer.dilation[0] * stride
        if isinstance(layer, nn.Conv1d):
            stride *= layer.stride[0]
    return reach, stride


def _require_transformers(kind: str) -> None:
    if find_spec("transformers") is None:
        raise UserError(f"the codec {kind} needs transformers; pip install 'raytrainer[codecs]'")


def _config(published: PublishedFiles) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**json.loads(published.config))


@functools.lru_cache(maxsize=2)  # also spares each of a Ray worker's tasks from loading it again
def _load(published: PublishedFiles, device: str) -> Any:
    from transformers import MODEL_MAPPING
    from transformers.utils import logging

    config, had_bars = _config(published), logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            model, found = MODEL_MAPPING[type(config)].from_pretrained(
                None,
                config=config,
                state_dict=safetensors.torch.load(published.weights),
                dtype=torch.float32,
                output_loading_info=True,
            )
    except (RuntimeError, safetensors.SafetensorError):
        found = None
    finally:
        if had_bars:
            logging.enable_progress_bar()
    if found is None or found["missing_keys"]:
        raise UserError(
            f"the {WEIGHTS} of this {config.model_type} codec is damaged, or does not match its {CONFIG}; "
            "download it again"
        )
    return model.to(device).eval().requires_grad_(False)
