"""The string that identifies an input in stored records: `DIGEST[+DATES][/EVALUATION]`.

DIGEST covers the input's operations and data, though only samples of large files. A killed run
resumes its position if DIGEST is unchanged. A finished call is skipped only if every part is:
DATES covers the modification times of large files, and EVALUATION the evaluation inputs. An input
that cannot be verified, such as a generator, gets random DATES, so it never matches.
"""

import uuid

_UNVERIFIABLE = "+unproven-"


def with_dates(digest: str, dates: str) -> str:
    return f"{digest}+{dates}" if dates else digest


def unverifiable(digest: str) -> str:
    return f"{digest}{_UNVERIFIABLE}{uuid.uuid4().hex}"


def is_unverifiable(identity: str) -> bool:
    return _UNVERIFIABLE in identity


def with_evaluation(training: str, evaluation: str) -> str:
    return f"{training}/{evaluation}"


def training_part(identity: str) -> str:
    return identity.partition("/")[0]


def digest_part(identity: str) -> str:
    return training_part(identity).partition("+")[0]
