from raytrainer.tokenizers.audio.codec import Codec
from raytrainer.tokenizers.audio.layout import Layout


class MyCodec(Codec):
    kind = "mine"
    sample_rate, group_samples, layout = 24_000, 320, Layout(level_codes=(1, 1), codebook_size=1024)

    def encode_piece(self, sound): ...  # mono float32 -> integers of (groups, codes a group)
    def decode_piece(self, codes, seed, lead): ...  # and back
    def files(self): ...  # all that it needs, as {name: bytes}

    @classmethod
    def from_files(cls, files): ...
