"""tf.contrib.training."""

import copy
import pickle

import tensorflow as tf
from tensorflow.contrib import training
from tensorflow.contrib.training.python.training import hparam

from ._inputs import error_of


def _hparams():
    return hparam.HParams(rate=0.5, steps=3, name="a", on=False, units=[1, 2], pair=(0.1, 0.2))


def _outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except Exception as error:
        return type(error).__name__


def hparams_from_text():
    texts = """|rate=1|rate=1e-3, steps=-4|rate = 2,|steps=1.5|steps=|name=|name=a b/c.d=e|on=true
        |on=False|on=2|on=yes|units=[3, 4 5]|units=[]|units=3|units=[a]|steps=[1]|units[1]=7
        |units[0]=1,units[0]=2|units[0]=[1]|units=[1],units[0]=2|steps=1,steps=2|other=1|steps
        |pair=[1,2]|steps=1,,on=1| steps=1|name=[a""".replace("\n        ", "").split("|")
    types = {name: kind for name, (kind, _) in _hparams()._hparam_types.items()}
    return {
        text: [_outcome(_hparams().parse, text), _outcome(training.parse_values, text, types, True)]
        for text in texts
    }


def hparams_keep_their_types():
    values = [1, 1.5, True, "x", b"x", None, [1], [1.5], (1,), [], {"a": 1}]
    names = [*_hparams().values(), "free", "unknown"]

    def fresh():
        return training.HParams(free=None, **_hparams().values())

    return {
        f"{name}={value!r}": [
            _outcome(fresh().override_from_dict, {name: value}),
            _outcome(fresh().get, name, value),
            _outcome(fresh().add_hparam, name, value),
        ]
        for name in names
        for value in values
    }


def hparams_methods():
    hparams = _hparams().parse_json('{"rate": 2, "units": [5]}').set_from_map({"steps": 9})
    hparams.add_hparam("extra", "e")
    hparams.set_hparam("on", True)
    hparams.del_hparam("pair")
    hparams.del_hparam("never")
    hparams.name, hparams.unlisted = "b", 1
    hparams.set_model_structure("structure")
    return [
        [str(hparams), repr(hparams), hparams.to_json(), hparams.to_json(1, sort_keys=True)],
        [repr(copy.deepcopy(hparams)), repr(pickle.loads(pickle.dumps(hparams)))],
        ["on" in hparams, "pair" in hparams, "unlisted" in hparams, hasattr(hparams, "pair")],
        hparams.get_model_structure(),
        error_of(training.HParams, values=1),
    ]


def placement():
    greedy = training.GreedyLoadBalancingStrategy(3, training.byte_size_load_fn)
    devices = []
    for strategy in (greedy, training.RandomStrategy(3, seed=2)):
        setter = tf.train.replica_device_setter(3, ps_strategy=strategy)
        with tf.Graph().as_default(), tf.device(setter):
            sizes = [9, 2, 3, 4, 1, 8, 2]
            devices += [tf.Variable(tf.zeros([n]), use_resource=False).device for n in sizes]
    return devices
