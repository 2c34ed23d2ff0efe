"""The text by which a record names an input: `OUTLINE[+PROOF][/EVALUATION]`.

Two inputs with one outline look alike, which is enough for a killed run to find its place. They are
the same only if their proofs agree too. An input that allows no proof gets a random one.
"""

import uuid

_UNPROVEN = "+unproven-"


def with_proof(outline: str, proof: str) -> str:
    return f"{outline}+{proof}" if proof else outline


def unproven(outline: str) -> str:
    return f"{outline}{_UNPROVEN}{uuid.uuid4().hex}"


def is_unproven(identity: str) -> bool:
    return _UNPROVEN in identity


def of_call(training: str, evaluation: str) -> str:
    return f"{training}/{evaluation}"


def training_part(identity: str) -> str:
    return identity.partition("/")[0]


def outline(identity: str) -> str:
    return training_part(identity).partition("+")[0]
