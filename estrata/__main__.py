"""usage: python -m estrata [--tf1] (script.py | -m module | -c code) [arguments]

Runs a program as Python does, with tf.estimator.train_and_evaluate swapped for estrata's.
With --tf1, the program's `import tensorflow` gives TensorFlow 1's API and behaviour.
For run, launch, predict and the rest, use the `estrata` command.
"""

import os
import sys

from estrata.compat import tf1
from estrata.engines import restarts
from estrata.errors import USER_ERRORS
from estrata.lifecycle import handover, swap
from estrata.lifecycle.cluster import is_chief
from estrata.process import program


def _hand_over() -> None:
    is_expected = os.environ.get(handover.MODEL_DIR) or os.environ.get(handover.TRIAL)
    try:
        if is_expected and is_chief():
            handover.finish_program()
    except USER_ERRORS as error:
        sys.exit(f"estrata error: {error}")


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    if wants_tf1 := words[:1] == ["--tf1"]:
        words = words[1:]
    if words in ([], ["-m"], ["-c"]):
        print(__doc__, end="", file=sys.stderr)
        sys.exit(2)
    if not words[0].startswith(("-m", "-c")) and not os.path.exists(words[0]):
        print(f"estrata: can't open file {words[0]!r}\n\n{__doc__}", end="", file=sys.stderr)
        sys.exit(2)
    restarts.watch_if_replica()
    swap.install()
    if wants_tf1:
        tf1.use_tf1()
    try:
        with swap.program():
            program.run([*words, *handover.trial_arguments()])
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    _hand_over()


if __name__ == "__main__":
    main(sys.argv[1:])
