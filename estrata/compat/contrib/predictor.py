"""`tf.contrib.predictor`: a model as a function that takes and returns dictionaries of arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

_DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


@dataclasses.dataclass(eq=False)
class Predictor:
    graph: tf.Graph = dataclasses.field(repr=False)
    session: Any = dataclasses.field(repr=False)
    feed_tensors: dict[str, tf.Tensor]
    fetch_tensors: dict[str, tf.Tensor]

    def __call__(self, input_dict: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(set(input_dict) - set(self.feed_tensors)):
            raise ValueError(f"The model's inputs are {sorted(self.feed_tensors)}, not {unknown}.")
        given = {name: value for name, value in input_dict.items() if value is not None}
        feeds = {self.feed_tensors[name]: value for name, value in given.items()}
        return self.session.run(self.fetch_tensors, feeds)


def _from_signature(graph: tf.Graph, session: Any, signature: Any) -> Predictor:
    inputs, outputs = (
        {key: tf.saved_model.get_tensor_from_tensor_info(info, graph) for key, info in side.items()}
        for side in (signature.inputs, signature.outputs)
    )
    return Predictor(graph, session, inputs, outputs)


def from_saved_model(
    export_dir: str,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: tf.Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> Predictor:
    if (input_names is None) != (output_names is None):
        raise ValueError("Give both input_names and output_names, or neither.")
    if sum(each is not None for each in (signature_def_key, signature_def, input_names)) > 1:
        raise ValueError("Give only one of signature_def_key, signature_def and input_names.")
    graph = graph or tf.Graph()
    with graph.as_default():
        session = tf.Session(config=config)
        tag_list = [tag.strip() for tag in (tags or tf.saved_model.SERVING).split(",")]
        signatures = tf.saved_model.load(session, tag_list, export_dir).signature_def
    if input_names is not None and output_names is not None:
        inputs, outputs = (
            {key: graph.get_tensor_by_name(name) for key, name in side.items()}
            for side in (input_names, output_names)
        )
        return Predictor(graph, session, inputs, outputs)
    if signature_def is None:
        key = signature_def_key or _DEFAULT_SIGNATURE
        if key not in signatures:
            raise ValueError(f"The model's signatures are {sorted(signatures)}, not {key!r}.")
        signature_def = signatures[key]
    return _from_signature(graph, session, signature_def)


def from_estimator(
    estimator: Any,
    serving_input_receiver_fn: Callable[[], Any],
    output_key: str | None = None,
    graph: tf.Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> Predictor:
    """Predicts with the Estimator's newest checkpoint."""
    graph = graph or tf.Graph()
    with graph.as_default():
        receiver = serving_input_receiver_fn()
        mode = tf.estimator.ModeKeys.PREDICT
        outputs = estimator.model_fn(receiver.features, None, mode, estimator.config).export_outputs
        if (key := output_key or _DEFAULT_SIGNATURE) not in outputs:
            raise KeyError(f"The model's export_outputs are {sorted(outputs)}, not {key!r}.")
        signature = outputs[key].as_signature_def(receiver.receiver_tensors)
        creator = tf.train.ChiefSessionCreator(config=config, checkpoint_dir=estimator.model_dir)
        return _from_signature(graph, tf.train.MonitoredSession(creator), signature)
