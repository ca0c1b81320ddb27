"""SNAC, the pretrained multi-scale neural codec, through the `snac` package."""

import json
import math
import pickle
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from snac import SNAC

from raytrainer.audio.codecs.pretrained import fetch_codec
from raytrainer.errors import UserError
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.codec import Codec, CodecLayout

_CONFIG, _WEIGHTS, _TORCH_WEIGHTS = "config.json", "model.safetensors", "pytorch_model.bin"

_GLOBAL_GENERATOR = threading.Lock()


class SnacCodec(Codec):
    """A SNAC model with its weights."""

    kind = "snac"
    gains_from_gpu = True

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> None:
        self.config = dict(config)
        with _GLOBAL_GENERATOR, torch.random.fork_rng([]):
            self.model = SNAC(**config).eval().requires_grad_(False)
        self.model.load_state_dict(weights)
        self.device = torch.device("cpu")

        strides = self.model.vq_strides
        self.sample_rate = self.model.sampling_rate
        self.group_samples = int(self.model.hop_length) * strides[0]
        self.layout = CodecLayout(tuple(strides[0] // stride for stride in strides), self.model.codebook_size)
        # Attention works in fixed windows, so a piece must start on one, and fill its last.
        self._window_groups = math.lcm(strides[0], self.model.attn_window_size or 1) // strides[0]
        self.context_groups = self._window_groups * math.ceil(8 / self._window_groups)
        self.piece_groups = 8 * self.context_groups

    def __reduce__(self) -> tuple[Any, ...]:
        # torch refuses to pickle weight-normed modules
        return self.from_files, (self.files(),), {"target_lufs": self.target_lufs}

    @classmethod
    def fetch(cls, name: str) -> Self:
        """Load it from a Hugging Face name, or from a folder with `config.json` and the weights."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            folder = fetch_codec(HubRepo(name), [_CONFIG, _WEIGHTS, _TORCH_WEIGHTS])
        try:
            config = json.loads((folder / _CONFIG).read_bytes())
            if (folder / _WEIGHTS).is_file():
                return cls(config, safetensors.torch.load_file(folder / _WEIGHTS))
            return cls(config, torch.load(folder / _TORCH_WEIGHTS, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise UserError(
                f"{folder / _TORCH_WEIGHTS} is damaged, or holds more than tensors; download it again"
            ) from None
        except (OSError, EOFError, ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{name} is not a SNAC model ({type(error).__name__}); it needs {_CONFIG}, "
                f"and a {_TORCH_WEIGHTS} or {_WEIGHTS} to match"
            ) from None

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(json.loads(files["snac.json"]), safetensors.torch.load(files["snac.safetensors"]))

    def files(self) -> dict[str, bytes]:
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()}
        return {
            "snac.json": json.dumps(self.config, sort_keys=True).encode(),
            "snac.safetensors": safetensors.torch.save(weights),
        }

    def to(self, device: str) -> Self:
        if torch.device(device) != self.device:
            self.device = torch.device(device)
            self.model.to(self.device)
        return self

    def code_vectors(self) -> np.ndarray:
        codebooks = torch.stack([level.codebook.weight for level in self.model.quantizer.quantizers])
        return torch.nn.functional.normalize(codebooks, dim=-1).cpu().numpy()  # SNAC matches by angle

    @torch.no_grad()
    def encode_piece(self, sound: np.ndarray) -> np.ndarray:
        levels = self.model.encode(torch.tensor(sound, device=self.device)[None, None])
        columns = [level.view(-1, n) for level, n in zip(levels, self.layout.level_codes, strict=True)]
        return torch.cat(columns, dim=1)[: len(sound) // self.group_samples].cpu().numpy()

    @torch.no_grad()
    def decode_piece(self, codes: np.ndarray, seed: int, lead: np.ndarray) -> np.ndarray:
        filled = np.pad(codes, ((0, -len(codes) % self._window_groups), (0, 0)), mode="edge")
        columns = torch.tensor(filled, dtype=torch.long, device=self.device).split(self.layout.level_codes, 1)
        # The decoder draws noise from the global generator: seed it, and put it back as it was.
        gpus = [self.device] if self.device.type == "cuda" else []
        with _GLOBAL_GENERATOR, torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            sound = self.model.decode([level.reshape(1, -1) for level in columns])
        return sound.flatten().cpu().numpy()
