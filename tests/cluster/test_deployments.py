"""The cluster files, checked without a cloud."""

import re
import shlex

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from raytrainer import load_config
from tests.conftest import ROOT


def test_the_cluster_file_fits_rays_schema():
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(prepare_config(cluster))
    assert all("ImageId" in node["node_config"] for node in cluster["available_node_types"].values())
    with pytest.raises(Exception, match="max_wrokers"):
        validate_config(prepare_config(cluster | {"max_wrokers": 1}))


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/rayjob.yaml", "deploy/Dockerfile"])
def test_a_cluster_runs_the_pinned_ray_and_files_of_the_checkout(name):
    text = (ROOT / name).read_text()
    assert set(re.findall(r"(?:rayproject/ray:|rayVersion: )([\d.]+)", text)) == {ray.__version__}
    named = re.findall(r"\b(?:deploy|docs|experiments)/[\w.-]*\w", text)
    assert named
    assert [file for file in named if not (ROOT / file).exists()] == []


def test_the_kuberay_job_is_a_valid_command_for_as_many_workers_as_it_can_have():
    spec = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]
    _, _, preset, *words = shlex.split(spec["entrypoint"])
    config = load_config(preset, {key[2:]: value for key, value in zip(words[::2], words[1::2], strict=True)})
    assert config.run.most_workers == spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]
