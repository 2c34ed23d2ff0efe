import sys

from tests.support import run

SCRIPT = """
import sys
from estrata.process import startup

startup.import_beam_for_local_use()
import apache_beam

assert not {"google.api_core", "apitools", "pymongo"} & set(sys.modules)
import google.cloud.storage  # A bucket's client needs one of them.
"""


def test_beams_cloud_modules_are_hidden_from_its_import_alone():
    run(sys.executable, "-c", SCRIPT)
