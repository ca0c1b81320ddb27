import os

import pytest


def pytest_configure(config):
    """Without a GPU, `pytest tests/gpu` runs on a simulated one. That changes torch, so it runs alone."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    import torch

    if not torch.backends.cuda.is_built():
        from tests.gpu import simulator

        simulator.install()


@pytest.fixture(autouse=True)
def without_real_kernels(request):
    from tests.gpu.support import IS_SIMULATED

    if IS_SIMULATED and request.node.get_closest_marker("real_gpu"):
        pytest.skip("needs a real GPU")
