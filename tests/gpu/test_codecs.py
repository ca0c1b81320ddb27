import numpy as np
import pytest

from raytrainer.audio.codecs.named import choose_codec
from tests.gpu.support import NEEDS_CUDA
from tests.music import melody
from tests.neural_codecs import random_codec

pytestmark = NEEDS_CUDA


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mimi", pytest.param("encodec_24khz", marks=pytest.mark.real_gpu), "dac_24khz"]
)
def test_a_pretrained_codec_follows_the_cpu(name):
    """The simulated device has no kernel for EnCodec's LSTM."""
    on_cpu, on_gpu = (choose_codec(f"{random_codec(name)[0]}:2").to(device) for device in ("cpu", "cuda"))
    codes = on_cpu.encode(sound := melody(0.4))
    assert (on_gpu.encode(sound) == codes).mean() >= 0.9
    expected = on_cpu.decode(codes)
    np.testing.assert_allclose(on_gpu.decode(codes), expected, atol=0.02 * np.abs(expected).max())
