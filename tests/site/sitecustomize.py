"""Every Python that the tests start runs this, which spares it most of its start.

It imports nothing of estrata's, since some of those processes must not.
"""

import atexit
import gc
import os

import fork_client

if os.environ.get(fork_client.FOLDER):
    fork_client.hand_over()

# As estrata.process.startup does for estrata's own processes.
gc.set_threshold(50_000, 10, 20)
atexit.register(gc.freeze)
