"""usage: python -m estrata (script.py | -m module | -c code) [arguments]

Runs a program as Python does, with tf.estimator.train_and_evaluate swapped for estrata's.
For run, launch, predict and the rest, use the `estrata` command.
"""

import os
import sys

from estrata import swap
from estrata.process import program


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return
    if words in ([], ["-m"], ["-c"]):
        print(__doc__, end="", file=sys.stderr)
        sys.exit(2)
    if not words[0].startswith(("-m", "-c")) and not os.path.exists(words[0]):
        print(f"estrata: can't open file {words[0]!r}\n\n{__doc__}", end="", file=sys.stderr)
        sys.exit(2)
    swap.install()
    program.run(words)


if __name__ == "__main__":
    main(sys.argv[1:])
