"""The roles of a job, and the `TF_CONFIG` of each."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Iterator, Mapping

from estrata.errors import EstrataError
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, WORKER, Cluster, Role


@dataclasses.dataclass(frozen=True)
class Layout:
    """The roles that a job has besides its chief."""

    workers: int = 0
    ps: int = 0
    evaluator: bool = True

    def __post_init__(self) -> None:
        if self.workers < 0 or self.ps < 0:
            raise EstrataError(f"Cannot run {self.workers} workers and {self.ps} ps.")

    @property
    def roles(self) -> list[Role]:
        roles = [Role(CHIEF)]
        roles += [Role(WORKER, i) for i in range(self.workers)]
        roles += [Role(PS, i) for i in range(self.ps)]
        if self.evaluator:
            roles.append(Role(EVALUATOR))
        return roles

    def environment(self, role: Role, addresses: Mapping[Role, str]) -> dict[str, str]:
        """This process's environment, with the role's `TF_CONFIG` and no `CLUSTER_SPEC`."""
        by_type: dict[str, tuple[str, ...]] = {}
        for listed in self.roles:
            if listed.type != EVALUATOR:
                by_type[listed.type] = (*by_type.get(listed.type, ()), addresses[listed])
        tf_config = Cluster(by_type, role, self.evaluator).tf_config()
        inherited = {name: value for name, value in os.environ.items() if name != "CLUSTER_SPEC"}
        return inherited | {"TF_CONFIG": json.dumps(tf_config)}


@contextlib.contextmanager
def reserved_port(host: str = "127.0.0.1") -> Iterator[int]:
    """Reserves a free port. The socket never listens, so a role's server can still bind it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
