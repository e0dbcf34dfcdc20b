"""Loops over other libraries' loaders, each on a line of its own. Prints each one's own waiting share."""

import json
import os
import sys
import time

import numpy as np

os.environ["KERAS_BACKEND"] = sys.argv[2] if len(sys.argv) > 2 else "tensorflow"
LOAD, STEP, COUNT = 0.03, 0.015, 40
shares = []


def load(number):
    time.sleep(LOAD)
    return np.float32([number])


def rows():
    for number in range(COUNT):
        yield load(number)


def train(make_batches):
    """The job's start-up lasts until the end of its very first step, and is left out."""
    stepped, began = 0.0, time.perf_counter() if shares else 0.0
    for _ in make_batches():
        before = time.perf_counter()
        time.sleep(STEP)
        stepped += (time.perf_counter() - before) * bool(began)
        ended = time.perf_counter()
        began = began or ended
    shares.append(1 - stepped / (ended - began))


def tf_data():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec([1]))
    train(lambda: dataset)
    train(dataset.map(lambda x: x + 1).as_numpy_iterator)
    in_graph = tf.function(lambda iterator: next(iterator))
    assert int(in_graph(iter(tf.data.Dataset.range(7, 9)))) == 7


def grain_and_hugging_face():
    import datasets
    import grain

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    train(lambda: grain.MapDataset.range(COUNT).map(load).to_iter_dataset(options))
    streamed = datasets.Dataset.from_dict({"x": range(COUNT)}).to_iterable_dataset()
    train(lambda: streamed.map(lambda row: {"x": load(row["x"])}))


def ray_data():
    import ray

    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    dataset = ray.data.range(COUNT, override_num_blocks=COUNT).map(lambda row: {"x": load(row["id"])})
    train(lambda: dataset.iter_batches(batch_size=1))


def fit(watch=lambda dataset: dataset, steps_per_execution=1):
    import keras
    import tensorflow as tf

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            ends.append(time.perf_counter())
            time.sleep(4 * STEP)
            slept.append(time.perf_counter() - ends[-1])

    def pairs():
        for row in rows():
            time.sleep(4 * LOAD)
            made.append(time.perf_counter())
            yield row[None], row[None]

    made, ends, slept = [], [], []
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=steps_per_execution)
    dataset = tf.data.Dataset.from_generator(pairs, output_signature=(tf.TensorSpec([1, 1]),) * 2).take(20)
    model.fit(watch(dataset), callbacks=[Clock()], verbose=0, shuffle=False)
    # The wait for a batch ends between its making and the callback, so the share lies between these two.
    woke = np.add(ends, slept)
    until_made = np.array(made)[np.searchsorted(made, ends[1:]) - 1] - woke[:-1]
    shares.append([sum(each.clip(0)) / (woke[-1] - woke[0]) for each in (until_made, ends[1:] - woke[:-1])])


def fit_in_graph():
    fit(steps_per_execution=4)


def fit_watched():
    import raydata_stats as rs

    stats = rs.StatsAggregator(in_process=True)
    fit(lambda dataset: stats.watch(dataset, "mine"))
    shares.append(stats.diagnose().waiting_share)


globals()[sys.argv[1]]()
print(json.dumps(shares))
