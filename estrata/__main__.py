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
from estrata.process import program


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
    with swap.program():
        program.run([*words, *handover.trial_arguments()])
    try:
        handover.finish_program()
    except USER_ERRORS as error:
        sys.exit(f"estrata error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
