"""A server's memory stays bounded, whatever it is sent and however often its model changes."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

from estrata.prediction.saved_model import SavedModel
from serving import memory
from serving.errors import RequestError
from serving.splitting import RequestSplitter
from tests.servers import Server
from tests.serving import loads
from tests.support import export_of, wait_for


@pytest.mark.slow
def test_swaps_and_costly_requests_leave_a_capped_server_as_it_was(finished, tmp_path):
    export = export_of(finished("classes") / "run")
    (tmp_path / "1").symlink_to(export)
    with Server(f"--model_base_path={tmp_path}", "--file_system_poll_wait_seconds=0.02") as server:
        loads.cap_memory(server)
        answered, lost, grown = loads.swap(server, tmp_path, export, 15)
        assert answered > 15
        assert lost == 0
        assert grown < 25

        idle, shapes = loads.peak_mb(server), loads.Shapes(export, 60 * loads.MB)
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            statuses = set(
                pool.map(lambda each: loads.send(server, each[0], each[1]()), shapes.all().values())
            )
        assert statuses <= {"200", "OK", *loads.REFUSALS}
        assert {"429", "RESOURCE_EXHAUSTED"} <= statuses
        assert loads.peak_mb(server) < idle + 1600
        many_rows = shapes.predict([100_000])
        wait_for(lambda: loads.send(server, "Predict", many_rows) == "OK", "the memory's release")
        assert "Traceback" not in server.log()


def test_a_request_is_refused_for_its_own_size_or_deferred_for_the_others():
    def code(size):
        try:
            with memory.Account(budget).active():
                memory.reserve(size)
        except RequestError as error:
            return error.code
        return "OK"

    budget = memory.Budget(3 * loads.MB)
    with memory.Account(budget).active():
        memory.reserve(3 * loads.MB)
        codes = [code(size * loads.MB) for size in (1, 2, 4)]
    assert codes == ["OK", "UNAVAILABLE", "RESOURCE_EXHAUSTED"]
    assert code(3 * loads.MB) == "OK"


def test_an_export_answers_in_pieces_as_it_does_at_once(finished):
    model = SavedModel(str(export_of(finished("classes") / "run")))
    inputs = {
        name: np.full(2500, b"", object) for name in model.signatures["serving_default"].inputs
    }
    inputs["distance (km)"] = np.linspace(0, 20, 2500)
    found, expected = (
        each.run("serving_default", inputs) for each in (RequestSplitter(model), model)
    )
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-6)


def test_another_model_is_never_split_and_is_charged_for_its_widest_tensor(tmp_path):
    def centred(x):
        wide = x[:, None] * tf.ones([1000])
        return {"y": tf.reduce_mean(wide, 1) - tf.reduce_mean(x)}

    function = tf.function(centred, [tf.TensorSpec([None], name="x")], autograph=False)
    tf.saved_model.save(tf.Module(), str(tmp_path), function)
    pieces, x = RequestSplitter(SavedModel(str(tmp_path))), np.arange(3001, dtype=np.float32)
    with memory.Account(memory.Budget(60 * loads.MB)).active():
        np.testing.assert_allclose(pieces.run("serving_default", {"x": x})["y"], x - 1500, atol=0.1)
        with pytest.raises(RequestError, match="over 60 MB of memory"):
            pieces.run("serving_default", {"x": np.zeros(20_000, np.float32)})
