"""Roles that meet in a bucket, with its delays, failures and limits."""

import collections
import os
import re
import time

import pytest
import tensorflow as tf

from estrata.lifecycle.coordination import checkpoints
from estrata.lifecycle.coordination.presence import Presence
from tests.clusters import EAGER_EVALUATION, Roles
from tests.support import wait_for

EIGHT_ROLES = ("chief", *(f"worker-{index}" for index in range(4)), "ps-0", "ps-1", "evaluator")


@pytest.fixture
def apart(monkeypatch):
    """Members that can tell only by heartbeats whether the others live, and give up after 4 s."""
    monkeypatch.setenv("ESTRATA_SILENCE_SECS", "4")
    monkeypatch.setattr(
        "estrata.lifecycle.coordination.presence._pid_namespace", lambda: os.urandom(8).hex()
    )


def statuses(presence, seconds):
    seen, deadline = set(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        seen.update(member.status for member in presence.members())
        time.sleep(0.02)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("stalled", ["a look", "a heartbeat", "everything"])
def test_a_stalled_request_makes_no_healthy_role_look_dead(bucket, apart, stalled):
    folder = f"{bucket.url}/members"
    with Presence(folder, "chief") as chief, Presence(folder, "worker-0", "chief") as worker:
        wait_for(
            lambda: [m.status for m in chief.members() + worker.members()] == ["alive"] * 2, ""
        )
        until, once = time.monotonic() + 6, [10]

        def stall(request):
            if stalled == "everything":
                return max(until - time.monotonic(), 0)
            verb, name = (
                ("list", "members/chief") if stalled == "a look" else ("write", "members/w")
            )
            return once.pop() if once and request.verb == verb and name in request.name else 0

        bucket.stall = stall
        assert statuses(chief, 9) == {"alive"}
        assert stalled == "everything" or not once
        with worker._writing:  # A role that really is silent is still found out.
            wait_for(lambda: chief.members()[0].status == "dead", "the silence to tell", 20)


def test_a_state_too_long_for_a_listing_is_read_from_its_file(bucket):
    folder = f"{bucket.url}/members"
    with Presence(folder, "chief", positions=list(range(5000))), Presence(folder, "ps-0") as ps:
        assert ps.members("chief")[0].state["positions"][-1] == 4999


def test_the_newest_checkpoint_is_found_just_after_its_state_was_rewritten(bucket):
    for step in (100_000, 7, 20_000_000):
        bucket.put(f"m/model.ckpt-{step}.index", b"")
        path = f"{bucket.url}/m/model.ckpt-{step}"
        state = bucket.put("m/checkpoint", f'model_checkpoint_path: "{path}"'.encode())
        assert checkpoints.latest(f"{bucket.url}/m") == (path, step)
        tf.io.gfile.stat(state)  # TensorFlow would now trust this size for 5 s.


@pytest.mark.slow
def test_eight_roles_make_under_two_requests_a_second_each_and_get_no_429(bucket, tmp_path):
    bucket.latency, bucket.failures = 0.05, 0.01
    clock_gap = time.time() - time.monotonic()
    options = {
        "max_steps": 500,
        "step_secs": dict.fromkeys(EIGHT_ROLES, 0.2),
        "config": {"save_checkpoints_steps": 400},
        "eval_spec": EAGER_EVALUATION,
    }
    with Roles(tmp_path, EIGHT_ROLES, bucket=bucket, **options) as job:
        job.start().finish()
    assert 429 not in {request.status for request in bucket.requests}
    assert job.notes("returned", "chief")[0]["metrics"]["loss"] == pytest.approx(job.true_loss(100))
    events = next((job.model_dir / "eval").glob("events.*"))
    steps = {event.step for event in tf.compat.v1.train.summary_iterator(str(events))}
    assert job.variable("global_step") in steps and list(job.model_dir.glob("events.*"))

    # While the chief trains. Checkpoints and summaries are the model's, not coordination.
    first, *_, last = (note["time"] - clock_gap for note in job.notes("step", "chief"))
    asked = collections.Counter(
        request.caller
        for request in bucket.requests
        if first <= request.at <= last and not re.search(r"ckpt|/checkpoint|events", request.name)
    )
    print({role: round(count / (last - first), 2) for role, count in asked.items()})
    assert asked.keys() == set(EIGHT_ROLES)
    assert max(asked[role] for role in EIGHT_ROLES[:-1]) <= 2 * (last - first)
