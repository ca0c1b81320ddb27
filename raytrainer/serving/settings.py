"""How a model is served. Flags, Python and a Serve config file all fill this. Imports nothing heavy."""

import dataclasses
import hashlib
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from raytrainer.config.values import Count, Natural, Positive, Range, convert
from raytrainer.errors import UserError, did_you_mean
from raytrainer.storage import Folder
from raytrainer.storage.hub import HubRepo

API_KEY_VARIABLE = "RAYTRAINER_API_KEY"


@dataclass(frozen=True)
class ServeSettings:
    """The flags of `raytrainer serve`, validated."""

    model: str
    name: str | None = None
    """The name that requests give as their model. By default the folder's, or the Hugging Face name."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in RAYTRAINER_API_KEY, or --no-auth."""
    port: Annotated[int, Range(1, 65535)] = 8000
    """The port to listen on."""
    no_auth: bool = False
    """Let anyone who can reach the address use the model without a key."""
    replicas: Annotated[int, Range(1, 1024)] = 1
    """Copies of the model, each in its own process."""
    max_replicas: Annotated[int, Range(1, 1024)] | None = None
    """Add replicas under load, up to this many."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """What a replica computes on."""
    threads: Annotated[int, Range(1, 1024)] | None = None
    """CPU threads of a replica. By default a share of this machine's cores, or 1 on a cluster."""
    quantize: Literal["int8"] | None = None
    """Store the matrices in 8 bits, which is faster on a CPU."""
    follow: bool = False
    """Switch to each new best checkpoint of a run that is still training."""
    follow_seconds: Annotated[float, Range(0, 10**6, open_low=True)] = 2.0
    """How often --follow looks for one."""
    slots: Annotated[int, Range(1, 4096)] | None = None
    """Sequences that a replica writes at once. By default 16."""
    cache_bytes: Count | None = None
    """The most memory for a replica's KV cache. By default 2 GiB, or a third of a GPU."""
    context: Count | None = None
    """Read at most this many tokens at a time, which shrinks the cache. By default the model's context."""
    max_queue: Natural = 128
    """Requests that may wait for a slot on a replica. Past that the answer is 503."""
    max_body_bytes: Count = 2**20
    """The largest request for text."""
    max_prompt_tokens: Count | None = None
    """The longest prompt. By default the context; of a longer one the model reads only the end."""
    max_tokens: Count = 4096
    """The most tokens that a request may ask for in one choice."""
    max_choices: Count = 32
    """The most choices in one request: n times the number of prompts."""
    max_upload_bytes: Count = 2**25
    """The largest request to the audio route."""
    max_prompt_seconds: Positive = 60.0
    """The longest audio prompt."""
    max_seconds: Positive = 120.0
    """The most new sound that a request may ask for."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, convert(field.name, getattr(self, field.name), field.type))
        if self.most_replicas < self.replicas:
            raise UserError(f"max_replicas ({self.max_replicas}) must be at least replicas ({self.replicas})")
        if self.quantize and self.device not in ("auto", "cpu"):
            raise UserError(f"int8 runs on a CPU; drop quantize, or the device {self.device}")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for key in values.keys() - known:
            raise UserError(f"serving has no setting {key}{did_you_mean(key, known)}")
        if "model" not in values:
            raise UserError("name the model to serve, under the key model")
        return cls(**values)

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def served_name(self) -> str:
        return self.name or (self.model if HubRepo.named_by(self.model) else Folder.at(self.model).name)

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def configured_key_digest() -> bytes | None:
    """The hash of the API key, if one is set.

    Replicas get only the digest, so the key shows up in none of Ray's logs or dashboards.
    """
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return key_digest(key) if key else None
