"""`Session.run` without its work of parsing the same fetches at every step.

A plan asks for the same set of tensors as `Session.run` would, and so uses the same executor. A
callable made from `CallableOptions` would not: Grappler would run again, and a random op inside a
function would start its sequence again.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as native

Picker = Callable[[Sequence[Any]], Any]
_MAX_PLANS = 64
_ON_CALLING_THREAD = tf.compat.v1.RunOptions(inter_op_thread_pool=-1)


def _key(fetches: Any) -> Hashable:
    """Identifies a structure of fetches, for as long as its leaves are kept alive."""
    kind = type(fetches)
    if kind is list or kind is tuple:
        return kind, *map(_key, fetches)
    if kind is dict:
        return kind, *fetches, *map(_key, fetches.values())
    return fetches if kind is str else id(fetches)


class Plan:
    """Structures of fetches as one flat list, with a function that rebuilds each from its values.

    Whatever is not a list, tuple, dictionary, tensor or op is left to `Session.run` to interpret.
    """

    def __init__(self, graph: tf.Graph, structures: Sequence[Any]) -> None:
        self._graph = graph
        self._leaves: list[Any] = []
        self._slots: dict[int, int] = {}
        self.fetches: list[Any] = []
        self.ops: list[tf.Operation] = []
        self.pickers = [self._add(each) if each is not None else _nothing for each in structures]
        self.is_plain = all(map(self._is_plain, self.fetches))
        self.outputs = [x._as_tf_output() for x in self.fetches] if self.is_plain else []
        self.targets = [op._c_op for op in self.ops]

    def _is_plain(self, fetch: Any) -> bool:
        if not (tf.is_symbolic_tensor(fetch) and fetch.graph is self._graph):
            return False
        return self._graph.is_fetchable(fetch.op) and "GetSessionHandle" not in fetch.op.type

    def _add(self, fetches: Any) -> Picker:
        kind = type(fetches)
        if kind is list or kind is tuple:
            items = [self._add(each) for each in fetches]
            return lambda values: kind([pick(values) for pick in items])
        if kind is dict:
            named = [(name, self._add(each)) for name, each in fetches.items()]
            return lambda values: {name: pick(values) for name, pick in named}
        self._leaves.append(fetches)
        if isinstance(fetches, str | tf.Variable):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                fetches = self._graph.as_graph_element(fetches)
        is_op = isinstance(fetches, tf.Operation) and fetches.graph is self._graph
        if is_op and self._graph.is_fetchable(fetches):
            self.ops += [] if fetches in self.ops else [fetches]
            return _nothing
        if id(fetches) not in self._slots:
            self._slots[id(fetches)] = len(self.fetches)
            self.fetches.append(fetches)
        return operator.itemgetter(self._slots[id(fetches)])


def _nothing(values: Sequence[Any]) -> None:
    return None


class Runner:
    """Runs plans in a session. Each begins with `always`, so `pickers` serve for all of them."""

    def __init__(self, session: tf.compat.v1.Session, always: Sequence[Any]) -> None:
        self._session, self._always = session, always
        self._plans: dict[Hashable, Plan] = {}
        self.pickers = Plan(session.graph, always).pickers
        self._inline = native.TF_NewBufferFromString(_ON_CALLING_THREAD.SerializeToString())
        weakref.finalize(self, native.TF_DeleteBuffer, self._inline)

    def plan(self, structures: list[Any]) -> Plan:
        key = _key(structures)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self._session.graph, [*self._always, *structures])
            del plan.pickers[: len(self._always)]
            self._session._extend_graph()
        return plan

    def run(
        self, plan: Plan, inline: bool, feeds: Any = None, options: Any = None, metadata: Any = None
    ) -> Any:
        """Returns the values of the plan's fetches. `inline` runs the ops on the calling thread."""
        session = self._session
        if plan.is_plain and not feeds and options is None:
            buffer = self._inline if inline else None
            # _do_call adds the failing op, and where it was made, to an error.
            call = session._call_tf_sessionrun
            return session._do_call(call, buffer, {}, plan.outputs, plan.targets, None)
        if inline:
            given, options = options, tf.compat.v1.RunOptions(inter_op_thread_pool=-1)
            options.MergeFrom(given or tf.compat.v1.RunOptions())
        return session.run((plan.fetches, plan.ops), feeds, options, metadata)[0]
