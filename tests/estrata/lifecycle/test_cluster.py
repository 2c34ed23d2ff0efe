import json
import os

import pytest

from estrata import ClusterError, Role, normalise_tf_config
from estrata.engines.layout import Layout
from estrata.engines.local import divide_machine
from estrata.lifecycle.cluster import read_cluster


def config(cluster, kind, index=0, **extra):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index, **extra}})


def test_a_process_with_no_cluster_is_the_chief():
    assert read_cluster({}).role.is_chief


def test_worker_0_leads_a_cluster_with_no_chief():
    roles = [
        read_cluster({"TF_CONFIG": config({"worker": ["a:1", "b:1", "c:1"]}, "worker", i)}).role
        for i in range(3)
    ]
    assert roles == [Role("chief"), Role("worker", 0), Role("worker", 1)]


def test_vertex_ai_tells_of_its_evaluator_in_cluster_spec_only():
    cluster = read_cluster(
        {
            "TF_CONFIG": config({"chief": ["a:2222"], "worker": ["b:2222"]}, "worker"),
            "CLUSTER_SPEC": config(
                {"workerpool0": ["a:2222"], "workerpool1": ["b:2222"], "workerpool3": ["c:2222"]},
                "workerpool1",
            ),
        }
    )
    assert (cluster.role, cluster.expects_evaluator, cluster.uses_all_reduce) == (
        Role("worker"),
        True,
        True,
    )


@pytest.mark.parametrize("kind", ["master", "evaluator"])
def test_normalising_keeps_the_trial_and_can_be_repeated(monkeypatch, kind):
    monkeypatch.setenv(
        "TF_CONFIG", config({"master": ["a:1"], "evaluator": ["b:1"]}, kind, trial="7")
    )
    before = read_cluster()
    normalise_tf_config()
    normalise_tf_config()
    assert read_cluster() == before
    assert json.loads(os.environ["TF_CONFIG"])["task"]["trial"] == "7"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "TF_CONFIG is not valid JSON"),
        (config({"chief": ["a:1", "b:1"]}, "chief"), "2 of the role chief"),
        (config({"chief": ["a:1"], "master": ["b:1"]}, "chief"), "2 of the role chief"),
        (
            config({"chief": ["a:1"], "evaluator": ["b:1", "c:1"]}, "chief"),
            "2 of the role evaluator",
        ),
        (config({"chief": ["a:1"]}, "evaluator", 1), "evaluator 1"),
        (config({"chief": ["a:1"], "worker": ["b:1"]}, "worker", 1), "worker 1"),
        (config({"ps": ["a:1"]}, "ps"), "no chief and no worker"),
        (config({"chief": ["a:1"], "ps": ["a:1"]}, "ps"), "gives a:1 to chief and ps"),
        (config({"chief": ["a"]}, "chief"), "'a' is not host:port"),
        (config({"boss": ["a:1"]}, "boss"), "unknown role 'boss'"),
        (json.dumps({"cluster": {"chief": ["a:1"]}}), 'needs a "task"'),
    ],
)
def test_an_impossible_cluster_is_refused_by_name(text, message):
    with pytest.raises(ClusterError, match=message):
        read_cluster({"TF_CONFIG": text})


def test_cores_and_gpus_are_divided_between_roles():
    shares = divide_machine(Layout(workers=1, ps=1), cores=16, gpus=["0", "1", "2", "3"])
    found = {
        str(role): (int(share["OMP_NUM_THREADS"]), share["CUDA_VISIBLE_DEVICES"])
        for role, share in shares.items()
    }
    assert found == {
        "chief": (6, "0,2"),
        "worker-0": (6, "1,3"),
        "ps-0": (2, ""),
        "evaluator": (2, ""),
    }
