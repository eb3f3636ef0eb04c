import pytest

from sayso import ResourceError, SettingsError
from sayso.operation.settings import Settings
from sayso_cluster.sizing import check_gpus, size


@pytest.mark.parametrize(
    ("given", "gpus", "expected"),
    [
        ({}, 0, (1, 0, 16)),
        ({"replicas": 3}, 0, (3, 0, 5)),
        ({}, 4, (4, 1, 1)),
        ({"device": "cpu"}, 4, (1, 0, 16)),
        ({"tensor_parallel": 2}, 4, (2, 2, 1)),
        ({"gpus_per_replica": 0.5, "replicas": 8}, 4, (8, 0.5, 1)),
    ],
)
def test_there_is_one_replica_for_each_gpu_or_a_share_of_the_cores_for_each_replica(given, gpus, expected):
    settings = size(Settings(model="m", **given), gpus, 16)
    check_gpus(settings, gpus)
    assert (settings.replicas, settings.gpus_per_replica, settings.cpus_per_replica) == expected


@pytest.mark.parametrize(
    "given", [{"replicas": 3}, {"tensor_parallel": 4}, {"gpus_per_replica": 0.4, "replicas": 5}], ids=str
)
def test_replicas_that_two_gpus_cannot_hold_are_refused(given):
    with pytest.raises(ResourceError, match="Too few GPUs"):
        check_gpus(size(Settings(model="m", **given), 2, 16), 2)


def test_a_replica_is_not_given_gpus_that_it_would_leave_idle():
    with pytest.raises(SettingsError, match="tensor_parallel is 1"):
        size(Settings(model="m", gpus_per_replica=2), 2, 16)
