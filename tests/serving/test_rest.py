"""The quick ways through the REST API give what the plain ones do."""

import asyncio
import concurrent.futures
import json
import types

import numpy as np
import pytest
from aiohttp import ClientSession
from aiohttp.test_utils import TestServer as LoopbackServer

from serving import memory
from serving.errors import RequestError
from serving.servable import Servable
from serving.server import rest, rest_json
from serving.server.monitoring import Monitor
from tests.support import FEATURES, export_of


@pytest.mark.parametrize(
    "value",
    ["0.1", "1e-320", "1e999", "NaN", "-Infinity", "18446744073709551615", r'"\ud800"', '"é null"'],
)
def test_json_is_read_and_written_as_the_standard_library_does(value):
    text = f'{{"inputs": [{value}]}}'
    request = rest_json.parse(text.encode())
    assert repr(request) == repr(json.loads(text))
    if "ud800" in value:
        with pytest.raises(RequestError, match="neither text nor"):
            rest_json.predict_inputs(request, {"x": types.SimpleNamespace(dtype=7)})
    else:
        assert repr(json.loads(rest_json.dumps(request))) == repr(request)


class CountedThreads(concurrent.futures.ThreadPoolExecutor):
    calls = 0

    def submit(self, *arguments):
        self.calls += 1
        return super().submit(*arguments)


def test_only_a_lone_callers_brief_requests_go_without_a_thread(finished, monkeypatch):
    servable = Servable("m", 1, str(export_of(finished("regression") / "run")))
    registry = types.SimpleNamespace(servable=lambda spec: servable)
    monitor, threads = Monitor(types.SimpleNamespace(enable=False)), CountedThreads(1)
    api = rest.RestApi(registry, monitor, threads, 60, 1 << 20, memory.Budget(1 << 30), False)
    monkeypatch.setattr(rest, "_BRIEF_SECS", 60)
    row = dict(zip(FEATURES, [2.5, "south", "true", "2024-02-01"], strict=True))
    expected = servable.model.run("serving_default", {n: [v] for n, v in row.items()})["prediction"]

    async def check(url, one, other):
        async def takes_thread(caller, rows=1, zone="south"):
            before, body = threads.calls, {"instances": [row | {"zone/área": zone}] * rows}
            async with caller.post(url, json=body) as response:
                assert response.status == (200 if zone else 400)
                if zone:
                    found = (await response.json())["predictions"]
                    np.testing.assert_allclose(found, np.repeat(expected, rows), atol=1e-4)
            return threads.calls > before

        assert [await takes_thread(one) for _ in range(3)] == [True, False, False]
        assert [await takes_thread(each) for each in (other, one, one)] == [True, True, False]
        assert [await takes_thread(one, rows) for rows in (9, 9, 999, 999)] == [1, 0, 1, 1]
        assert [await takes_thread(one, zone=zone) for zone in (None, "south")] == [False, True]
        monkeypatch.setattr(rest, "_BRIEF_SECS", 0)
        assert [await takes_thread(one) for _ in range(2)] == [False, True]

    async def serve():
        server = LoopbackServer(api.application(), host="127.0.0.1")
        async with server, ClientSession() as one, ClientSession() as other:
            await check(server.make_url("/v1/models/m:predict"), one, other)

    with threads:
        asyncio.run(serve())
