"""Every Python that the tests start runs this, which spares it most of its start."""

import os
import runpy

import fork_client

if os.environ.get(fork_client.FOLDER):
    fork_client.hand_over()

# By path, since some of those processes must not import estrata.
_STARTUP = os.path.join(os.path.dirname(__file__), "../../estrata/process/startup.py")
runpy.run_path(_STARTUP)["collect_garbage_less"]()
