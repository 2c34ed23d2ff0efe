"""Builds random input pipelines from a seed, and reads them with and without the rewrite."""

import random
import re

import numpy as np
import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.inputs import iterators

tf1 = tf.compat.v1
WORDS = ["a", "bb", "Cc", "d d", "", "é"]
FEATURES = {
    "x": tf.io.FixedLenFeature([], tf.float32),
    "v": tf.io.FixedLenFeature([2, 3], tf.float32),
    "n": tf.io.FixedLenFeature([], tf.int64),
    "optional": tf.io.FixedLenFeature([1], tf.int64, default_value=[7]),
    "word": tf.io.FixedLenFeature([], tf.string, default_value="none"),
    "raw": tf.io.FixedLenFeature([], tf.string),
    "ids": tf.io.VarLenFeature(tf.int64),
    "tags": tf.io.VarLenFeature(tf.string),
    "times": tf.io.FixedLenSequenceFeature([], tf.float32, allow_missing=True),
}


def example(r, is_bad):
    record = tf.train.Example()
    f = record.features.feature
    f["x"].float_list.value.append(r.gauss(0, 3))
    f["v"].float_list.value.extend(r.gauss(0, 3) for _ in range(6))
    f["n"].int64_list.value.append(r.randrange(-3, 9))
    f["raw"].bytes_list.value.append(r.randbytes(8))
    if r.random() < 0.7:
        f["optional"].int64_list.value.append(r.randrange(5))
        f["word"].bytes_list.value.append(r.choice(WORDS).encode())
        f["ids"].int64_list.value.extend(r.choices(range(9), k=r.randrange(4)))
        f["tags"].bytes_list.value.extend(w.encode() for w in r.choices(WORDS, k=r.randrange(4)))
        f["times"].float_list.value.extend(r.random() for _ in range(r.randrange(4)))
    fault = r.randrange(7) if is_bad else None
    if fault == 0:
        del f["x"]
    elif fault == 1:
        f["v"].float_list.value.append(1)
    elif fault == 2:
        f["ids"].float_list.value.append(1)
    elif fault in (3, 4):
        f["raw"].bytes_list.value[0] = b"" if fault == 3 else b"12345678abcd"
    elif fault == 5:
        f["times"].int64_list.value.append(1)
    return b"\x0a\x7f" if fault == 6 else record.SerializeToString()


def line(r, is_bad):
    words = " ".join(r.choices(WORDS, k=r.randrange(1, 5)))
    fields = [f"{r.gauss(0, 3):.4f}", str(r.randrange(-3, 9)), words, f"{r.random():.2f} 2 3"]
    if is_bad:
        fields[r.randrange(4)] = r.choice(["oops", "", "1,2", "1 2"])
    return ",".join(fields[: 2 if is_bad and r.random() < 0.3 else 4])


def source(r, folder):
    """A dataset, and the function that makes a dictionary of each element."""
    count, form = r.randrange(20, 150), r.choice(["examples", "examples", "csv", "split", "arrays"])
    bad = r.sample(range(count), r.choice([0, 0, 1, 2]))
    if form == "arrays":
        numbers = np.random.default_rng(count).normal(size=(count, 7)).astype("f") * 3
        columns = {"x": numbers[:, 0], "v": numbers[:, 1:], "word": r.choices(WORDS, k=count)}
        return tf.data.Dataset.from_tensor_slices(columns | {"n": np.arange(count) % 7}), None
    paths = [str(folder / f"part{i}") for i in range(2)]
    for i, path in enumerate(paths):
        flags = [row in bad for row in range(i, count, 2)]
        if form == "examples":
            with tf.io.TFRecordWriter(path) as writer:
                for is_bad in flags:
                    writer.write(example(r, is_bad))
        else:
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(line(r, is_bad) + "\n" for is_bad in flags)
    spec = {key: FEATURES[key] for key in ["n", *r.sample(list(FEATURES), r.randrange(1, 6))]}
    is_old = r.random() < 0.3

    def parse(record):
        if form == "examples":
            row = tf.io.parse_single_example(record, spec)
            return row | ({"raw": tf.io.decode_raw(row["raw"], tf.int16)} if "raw" in row else {})
        if form == "csv":
            x, n, text, v = tf.io.decode_csv(record, [[0.5], tf.constant([], tf.int64), [""], [""]])
        else:
            parts = (
                tf1.string_split([record], ",").values if is_old else tf.strings.split(record, ",")
            )
            x, n = tf.strings.to_number(parts[0]), tf.strings.to_number(parts[1], tf.int64)
            text, v = parts[2], parts[-1]
        return {"x": x, "n": n, "word": text, "v": tf.strings.to_number(tf.strings.split(v))}

    reader = tf.data.TFRecordDataset if form == "examples" else tf.data.TextLineDataset
    files, way = tf.data.Dataset.from_tensor_slices(paths), r.randrange(8)
    if way == 0:
        return files.interleave(lambda path: reader(path).map(parse), 2, 3), None
    if way == 1:
        return files.flat_map(lambda path: reader(path).skip(1).map(parse)), None
    return reader(paths), parse


def changes(x, table):
    """The functions that suit a tensor. Some have no rule, and some fail for some rows."""
    if isinstance(x, tf.SparseTensor):
        return [
            tf.sparse.to_dense,
            lambda x: x.values,
            lambda x: x.with_values(x.values + x.values),
        ]
    found = [
        lambda x: tf.stack([x, x], -1),
        lambda x: x[None],
        lambda x: tf.reshape(x, [-1]),
        tf.size,
    ]
    if x.shape.rank:
        found += [lambda x: x[0], lambda x: x[-1], lambda x: x[1:], lambda x: x[..., :2], tf.shape]
        found += [lambda x: tf.concat([x, x], -1), tf.transpose, lambda x: x[::-1], tf.squeeze]
        found += [lambda x: tf.gather(x, [1, 0]), lambda x: tf.reverse(x, [0])]
    if x.shape.rank == 1:
        found += [lambda x: tf.pad(x, [[1, 2]], constant_values=tf.zeros([], x.dtype))]
        found += [lambda x: tf.concat([tf.zeros([1], x.dtype), x], 0), lambda x: tf.tile(x, [2])]
        found += [lambda x: x[-2:], lambda x: tf.slice(x, [1], [-1])]
    if x.dtype == tf.string:
        own = [tf.strings.lower, tf.strings.length, tf.strings.strip, lambda x: x + "!"]
        own += [
            lambda x: tf.strings.to_hash_bucket_fast(x, 11),
            lambda x: tf.strings.substr(x, 0, 2),
        ]
        own += [lambda x: tf.strings.regex_replace(x, "b+", "-"), lambda x: tf.equal(x, "a")]
        own += [table.lookup] * 2 if table else []
        own += [tf.strings.split, lambda x: tf.strings.join([x, "z"])] * (x.shape.rank == 0)
    elif x.dtype.is_floating:
        own = [lambda x: x / 255 - 0.5, lambda x: x * 0.3 * 0.7, lambda x: x + 0.1 + 0.7, tf.round]
        own += [
            lambda x: x * 0.3,
            lambda x: x + 0.1,
            lambda x: x * 0.3 + x * 0.7,
            tf.abs,
            tf.square,
        ]
        own += [lambda x: tf.clip_by_value(x, -1, 1), lambda x: tf.where(x > 0, x, -x / 3), tf.exp]
        own += [lambda x: tf.cast(x, tf.int32), tf.reduce_sum, lambda x: (x - 0.3) / 0.7 * 1.1]
        own += [lambda x: x + tf.random.uniform([]), lambda x: x[..., None] * [0.1, 0.3, 0.9]]
        own += [lambda x: tf1.where(x > 0, x, tf.zeros_like(x)), tf.function(lambda x: 1 - x)]
    elif x.dtype.is_integer:
        own = [
            lambda x: tf.cast(x, tf.float32),
            lambda x: x % 3,
            lambda x: 9 // (x + 3),
            tf.as_string,
        ]
        own += [lambda x: tf.one_hot(tf.cast(x, tf.int32), 4), tf.reduce_sum, lambda x: x > 2]
        own += [lambda x: tf.gather(tf.range(12.0), tf.cast(x, tf.int32) % 12)]
    else:
        own = [tf.logical_not, lambda x: tf.cast(x, tf.float32)]
    return (found if x.shape.rank is not None else []) + own * 2


def random_function(seed, table):
    def function(row):
        r, row = random.Random(seed), dict(row)
        for key in r.choices(sorted(row), k=r.randrange(1, 4)):
            name = "m" if key == "n" else key
            try:
                row[name] = r.choice(changes(row[key], table))(row[key])
            except ValueError:  # It does not suit the shape.
                continue
        if len(row) > 2 and r.random() < 0.2:
            del row[r.choice(sorted(set(row) - {"n"}))]
        return row

    return function


def mapped(r, dataset, function):
    # Random ops draw in no fixed order in a parallel map.
    serial = dataset.map(function)
    is_random = any(
        op.type == "RandomUniform" for op in serial._map_func.function.graph.get_operations()
    )
    return serial if is_random or r.random() < 0.6 else dataset.map(function, 3)


def random_stage(r, dataset):
    count = r.randrange(1, 90)
    options = [
        lambda: dataset.shuffle(count, seed=r.choice([None, 3])),
        lambda: dataset.shuffle(count, seed=4, reshuffle_each_iteration=False),
        lambda: dataset.shuffle(count).repeat(2),
        lambda: dataset.repeat(r.choice([None, 1, 2, 3])),
        lambda: dataset.repeat(2),
        lambda: dataset.take(count + 30),
        lambda: dataset.skip(count % 9),
        lambda: dataset.shard(2, count % 2),
        lambda: dataset.prefetch(count % 4),
        dataset.cache,
    ]
    return r.choice(options)()


def pipeline(seed, folder, has_table):
    r = random.Random(seed)
    keys = tf.lookup.KeyValueTensorInitializer(WORDS[:3], np.arange(3, dtype=np.int64))
    table = tf.lookup.StaticVocabularyTable(keys, 2) if has_table else None
    dataset, parse = source(r, folder)
    if parse:
        dataset = random_stage(r, dataset) if r.random() < 0.5 else dataset
        dataset = mapped(r, dataset, parse)
    for _ in range(r.randrange(5)):
        draw = r.random()
        if draw < 0.4:
            dataset = mapped(r, dataset, random_function(r.random(), table))
        elif draw < 0.5:
            dataset = dataset.filter(lambda row: tf.not_equal(row["n"] % 3, 0))
        elif draw < 0.52:
            dataset = dataset.ignore_errors()
        else:
            dataset = random_stage(r, dataset)
    size, drops, specs = r.randrange(16, 40), r.random() < 0.3, dataset.element_spec.values()
    can_pad = all(isinstance(x, tf.TensorSpec) and x.shape.rank is not None for x in specs)
    varies = can_pad and not all(x.shape.is_fully_defined() for x in specs)
    if can_pad and r.random() < (0.7 if varies else 0.1):
        width = r.choice([None, None, 5])
        shapes = {
            k: [n or width for n in x.shape.as_list()] for k, x in dataset.element_spec.items()
        }
        dataset = dataset.padded_batch(size, shapes, drop_remainder=drops)
    elif r.random() < 0.15:
        fused = tf.data.experimental.map_and_batch(
            random_function(r.random(), table), size, drop_remainder=drops, num_parallel_calls=1
        )
        dataset = dataset.apply(fused)
    else:
        dataset = dataset.batch(size, drops)
    return random_stage(r, dataset) if r.random() < 0.3 else dataset


def kernel_message(error):
    """The op's own words, without the names of the stages and nodes around it."""
    text = re.sub(
        r"Error in user-defined function passed to \S+ transformation with \S+ \S+ ",
        "",
        error.message,
    )
    text = re.sub(r"\{\{function_node \S+\}\} ", "", text.split("\n\t [[")[0])
    return text.strip().splitlines()[-1]


def read(batch, start, steps=12):
    """Each batch's shapes and bytes, and then the error, if there is one."""
    results = []
    with tf1.Session() as session:
        session.run(tf1.tables_initializer())
        session.run(start)
        try:
            for _ in range(steps):
                arrays = map(np.asarray, tf.nest.flatten(session.run(batch)))
                results.append(
                    [(x.shape, x.tolist() if x.dtype == object else x.tobytes()) for x in arrays]
                )
        except tf.errors.OpError as error:
            results.append((type(error).__name__, kernel_message(error)))
    return results


def both_ways(build, is_one_shot=False):
    """Returns what an input gives as written, what it gives once rewritten, and the notes."""
    with tf.Graph().as_default() as graph:
        graph.seed = 1
        if is_one_shot:
            iterator, start = tf1.data.make_one_shot_iterator(build()), []
        else:
            iterator = tf1.data.make_initializable_iterator(build())
            start = iterator.initializer
        batch = iterator.get_next()
        written = read(batch, start)
        iterators.rewrite()
        return written, read(batch, start), switch.notes()


def compare(seed, folder):
    is_one_shot = seed % 4 == 0
    return both_ways(lambda: pipeline(seed, folder, not is_one_shot), is_one_shot)
