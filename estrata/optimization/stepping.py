"""A `MonitoredSession`'s steps, calling only the hooks that have something to do.

Hooks are called in their usual order, with their usual arguments, and each step fetches what it
would under stock. A hook with no gate in `idle_hooks` sees every step.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.training import monitored_session

from estrata.optimization import fetching, idle_hooks, switch
from estrata.optimization.input_wait import InputWait
from estrata.optimization.threads import ThreadChoice
from estrata.process.patching import wrap_on_import

_train = tf.compat.v1.train


class FastSteps(tf.compat.v1.train.SessionRunHook):
    """Add this hook to a `MonitoredSession` to make its steps fast.

    Args:
        step_after: In training, gives the tensor of the global step after the train op. One call
            of `run` then takes many steps, since Estimator's loop only keeps the last loss.
        report: Is given one line that says what was changed.
    """

    def __init__(
        self,
        step_after: Callable[[], tf.Tensor] | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self.step_after, self._report = step_after, report
        self.threads: ThreadChoice | None = None
        self.input_wait: InputWait | None = None

    def begin(self) -> None:
        if switch.is_enabled():
            _patch_sessions()

    def start(self, session: tf.compat.v1.Session) -> ThreadChoice:
        self.threads = ThreadChoice(session)
        self.input_wait = InputWait(session.graph) if self._report else None
        return self.threads

    def report(self) -> None:
        if not (self._report and self.threads and self.input_wait):
            return
        changes = [*switch.notes(), "skipped idle hooks"]
        changes += ["ran each step on one thread"] if self.threads.prefers_inline else []
        share, self.input_wait = self.input_wait.share, None
        wait = "" if share is None else f" {share:.0%} of a step waits for input."
        self._report(f"For speed: {'; '.join(changes)}.{wait} {switch.VARIABLE}=0 turns this off.")

    def end(self, session: tf.compat.v1.Session) -> None:
        self.report()


@functools.cache
def _patch_sessions() -> None:
    creator = "_MonitoredSession._CoordinatedSessionCreator.create_session"
    wrap_on_import(monitored_session.__name__, creator, _create_session)


def _create_session(original: Callable[[Any], Any], creator: Any) -> Any:
    coordinated = original(creator)
    owner = next((hook for hook in creator._hooks if isinstance(hook, FastSteps)), None)
    # A cost model comes back in each step's metadata, which a plan does not ask for.
    if owner and switch.is_enabled() and not creator.tf_sess._config.graph_options.build_cost_model:
        coordinated._sess = _GatedSession(creator.tf_sess, creator._hooks, creator.coord, owner)
    return coordinated


def _always() -> bool:
    return True


class _GatedSession(monitored_session._HookedSession):
    def __init__(
        self, session: tf.compat.v1.Session, hooks: list[Any], coord: Any, owner: FastSteps
    ) -> None:
        super().__init__(session, hooks)
        self._coord, self._owner, self._threads = coord, owner, owner.start(session)
        self._end_of_input: Exception | None = None
        self._starts_input = False
        self._no_options = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
        active = [
            hook
            for hook in hooks
            if idle_hooks.defines(hook, "before_run") or idle_hooks.defines(hook, "after_run")
        ]
        found = idle_hooks.gates(active, owner.step_after() if owner.step_after else None)
        gates = [
            gate
            or idle_hooks.Gate(None, _always if idle_hooks.defines(hook, "before_run") else None)
            for hook, gate in zip(active, found, strict=True)
        ]
        self._runner = fetching.Runner(session, [gate.watched for gate in gates])
        listed = list(enumerate(zip(active, gates, self._runner.pickers, strict=True)))
        self._before = [(i, hook, g.is_due_before) for i, (hook, g, _) in listed if g.is_due_before]
        self._passengers = {i for i, (_, gate, _) in listed if gate.is_passenger}
        self._periodic = {i for i, gate in enumerate(found) if gate} - self._passengers
        self._passenger_fetches: dict[tuple[int, ...], list[Any]] = {}
        self._after = [(i, hook, gate.is_due_after, pick) for i, (hook, gate, pick) in listed]

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        if self._end_of_input:
            error, self._end_of_input = self._end_of_input, None
            raise error
        if feed_dict or options or run_metadata or self.should_stop():
            return super().run(fetches, feed_dict, options, run_metadata)
        context = _train.SessionRunContext(_train.SessionRunArgs(fetches), self._sess)
        idle = self._runner.plan([fetches])
        try:
            plan, values = self._step(context, idle)
        except tf.errors.OutOfRangeError:
            self._starts_input = True  # The caller may open another, which must see the pool.
            raise
        if self._owner.step_after:
            is_ending = self._coord.should_stop
            try:
                while not (context.stop_requested or is_ending()):
                    plan, values = self._step(context, idle)
            except (tf.errors.OutOfRangeError, StopIteration) as error:
                self._end_of_input = error  # Raised next time, so the caller gets the last loss.
        self._should_stop = context.stop_requested
        return plan.pickers[0](values)

    def _step(self, context: Any, plan: fetching.Plan) -> tuple[fetching.Plan, Any]:
        requests = {}
        for index, hook, is_due in self._before:
            if is_due() and (request := hook.before_run(context)) is not None:
                requests[index] = request
        pickers, (options, metadata) = {}, self._no_options
        if requests:
            wanted = [request.fetches for request in requests.values()]
            if not self._periodic.isdisjoint(requests):
                wanted += self._along_with(requests)
            plan = self._runner.plan([context.original_args.fetches, *wanted])
            pickers = dict(zip(requests, plan.pickers[1:], strict=False))
            feeds, given = self._merge(requests)
            if given is None:
                values = self._timed_run(plan, feeds)
            else:
                options, metadata = given, tf.compat.v1.RunMetadata()
                values = self._runner.run(plan, False, feeds, options, metadata)
        else:
            values = self._timed_run(plan, None)
        for index, hook, is_due_after, pick in self._after:
            if index in pickers:
                results = pickers[index](values)
            else:
                results = pick(values)
                if is_due_after and not is_due_after(results):
                    continue
            hook.after_run(context, _train.SessionRunValues(results, options, metadata))
        return plan, values

    def _along_with(self, requests: dict[int, Any]) -> list[Any]:
        """What passengers fetched when the same hooks were first due."""
        others = tuple(index for index in requests if index not in self._passengers)
        if fetched := [requests[index].fetches for index in self._passengers & requests.keys()]:
            self._passenger_fetches[others] = fetched
        return self._passenger_fetches.get(others, [])

    def _merge(self, requests: dict[int, Any]) -> tuple[dict[Any, Any], Any]:
        """The hooks' feeds, and their options if any has some."""
        feeds: dict[Any, Any] = {}
        options = None
        for request in requests.values():
            if request.feed_dict:
                conflict = "Same tensor is fed by two hooks."
                self._raise_if_feeds_intersects(feeds, request.feed_dict, conflict)
                feeds.update(request.feed_dict)
            if request.options:
                options = options or tf.compat.v1.RunOptions()
                self._merge_run_options(options, request.options)
        return feeds, options

    def _timed_run(self, plan: fetching.Plan, feeds: Any) -> Any:
        threads, wait = self._threads, self._owner.input_wait
        options = metadata = None
        if wait and wait.is_due:
            options, metadata = wait.options, tf.compat.v1.RunMetadata()
        started = time.perf_counter()
        if threads.inline and not self._starts_input:
            values = threads.call_inline(self._runner.run, plan, True, feeds, options, metadata)
        else:
            self._starts_input = False
            values = self._runner.run(plan, False, feeds, options, metadata)
        seconds = time.perf_counter() - started
        if wait and options is not None:
            wait.record_trace(metadata, seconds)
            if wait.is_measured:
                self._owner.report()
            return values
        threads.record(seconds)
        if wait:
            wait.record(seconds)
        return values
