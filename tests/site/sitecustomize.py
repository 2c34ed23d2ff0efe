"""Every Python that the tests start runs this, which takes minutes off their TensorFlow imports."""

import os
import runpy

# By path, since some of those processes must not import estrata.
_STARTUP = os.path.join(os.path.dirname(__file__), "../../estrata/process/startup.py")
runpy.run_path(_STARTUP)["collect_garbage_less"]()
