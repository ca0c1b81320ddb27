"""All that a task, codec, callback or tracker of your own needs. docs/python.md lists the names."""

from raytrainer.audio.sound import Sound
from raytrainer.cli import main
from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.dataset import Dataset, Examples, TokenDataset
from raytrainer.data.rng import KeyedRNG
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.attention import AttentionContext
from raytrainer.model.loss import IGNORE, head_loss
from raytrainer.model.tensors import fill
from raytrainer.model.transformer import (
    Batch,
    Embedding,
    Linear,
    LMHead,
    LossOutput,
    TokenEmbedding,
    Transformer,
)
from raytrainer.tasks import register_task
from raytrainer.tasks.base import Prompt, Task, Token
from raytrainer.tasks.sound import SoundRequest, SoundTask
from raytrainer.tasks.text import TextTask
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.codec import Codec, CodecLayout
from raytrainer.tokenizers.text import TextTokenizer
from raytrainer.training.callbacks.base import Callback
from raytrainer.training.messages import Event, Sampled
from raytrainer.training.trackers.base import RunInfo, Tracker
from raytrainer.training.trainer import Trainer

__all__ = [
    "IGNORE",
    "Architecture",
    "AttentionContext",
    "Batch",
    "Callback",
    "Codec",
    "CodecLayout",
    "Config",
    "Corpus",
    "Dataset",
    "Embedding",
    "Event",
    "Examples",
    "KeyedRNG",
    "LMHead",
    "Linear",
    "LossOutput",
    "Prompt",
    "RunInfo",
    "Sampled",
    "Sound",
    "SoundRequest",
    "SoundTask",
    "Task",
    "TextTask",
    "TextTokenizer",
    "Token",
    "TokenDataset",
    "TokenEmbedding",
    "Tokenizer",
    "Tracker",
    "Trainer",
    "Transformer",
    "UserError",
    "fill",
    "head_loss",
    "main",
    "register_task",
]
