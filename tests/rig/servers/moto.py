"""moto, as an AWS that checks signatures and IAM policies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import boto3  # type: ignore[import-untyped]

from rig import tools
from rig.process import Process, free_port
from rig.servers import call

REGION = "eu-west-1"


class Moto:
    """Authentication is on, except within `as_admin`."""

    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._roles = 0
        self._session = boto3.Session("admin", "admin", region_name=REGION)
        self.process = Process([tools.program("moto_server"), "-H", "127.0.0.1", "-p", port], directory / "moto.log")
        self.process.wait_listening(port, timeout=180)
        self._allow_unchecked("0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.process.stop()

    @contextmanager
    def as_admin(self, service: str) -> Iterator[Any]:
        """Gives a boto3 client. Nothing is checked meanwhile, so run nothing else within the block."""
        self._allow_unchecked("inf")
        try:
            yield self._session.client(service, endpoint_url=self.url)
        finally:
            self._allow_unchecked("0")

    def credentials(self, *actions: str) -> tuple[str, str, str]:
        """The key, secret and token of a new role that may perform `actions` and nothing else."""
        self._roles += 1
        name = f"role-{self._roles}"
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": actions, "Resource": "*"}]}
        with self.as_admin("iam") as iam:
            arn = iam.create_role(RoleName=name, AssumeRolePolicyDocument="{}")["Role"]["Arn"]
            iam.put_role_policy(RoleName=name, PolicyName=name, PolicyDocument=json.dumps(policy))
        with self.as_admin("sts") as sts:
            given = sts.assume_role(RoleArn=arn, RoleSessionName=name)["Credentials"]
        return given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]

    def _allow_unchecked(self, count: str) -> None:
        call("POST", f"{self.url}/moto-api/reset-auth", count.encode(), {"Content-Type": "text/plain"}, timeout=120)
