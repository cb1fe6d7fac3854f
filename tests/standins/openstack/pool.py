"""A pool of Octavia or of OTC's ELB. Its balancer takes one change at a time."""

from typing import Any
from uuid import uuid4

from rig.http import Reply, Request, Server


class Pool(Server):
    """Octavia applies a change when the test calls `settle`. OTC applies it at once, and shows no such status."""

    def __init__(self, is_otc: bool = False) -> None:
        self.id, self._is_otc = str(uuid4()), is_otc
        self.algorithm, self.provider = "ROUND_ROBIN", "amphora"
        self.persistence: dict[str, str] | None = None
        self.neighbour: Pool | None = None
        """Another pool, which is served at this one's address."""
        self._members: dict[str, dict[str, Any]] = {}
        self._pending: dict[str, int] = {}
        super().__init__()

    def add_member(self, address: str, port: int, weight: int) -> str:
        member = {"id": str(uuid4()), "address": address, "protocol_port": port, "weight": weight}
        self._members[str(member["id"])] = member
        return str(member["id"])

    def weights(self) -> list[int]:
        return [member["weight"] for member in self._members.values()]

    def is_pending(self) -> bool:
        return bool(self._pending)

    def settle(self) -> None:
        for member, weight in list(self._pending.items()):
            self._members[member]["weight"] = weight
            del self._pending[member]

    def handle(self, request: Request) -> Reply:
        if self.neighbour and self.neighbour.id in request.path:
            return self.neighbour.handle(request)
        path = f"{'/elb' if self._is_otc else '/v2/lbaas'}/pools/{self.id}/members"
        if request.method == "GET" and request.path == path:
            return Reply.json(self._page(request.query.get("marker")))
        if request.path == path.removesuffix("/members"):
            pool = {"lb_algorithm": self.algorithm, "session_persistence": self.persistence}
            return Reply.json({"pool": pool | {"loadbalancers": [{"id": "front"}]}})
        if request.path == "/v2/lbaas/loadbalancers/front":
            return Reply.json({"loadbalancer": {"provider": self.provider}})
        member = self._members.get(request.path.removeprefix(f"{path}/"))
        if request.method != "PUT" or not member:
            return Reply.json({"faultstring": "not found"}, 404)
        if self._pending:
            return Reply.json({"faultstring": "Load Balancer is immutable and cannot be updated."}, 409)
        self._pending[member["id"]] = request.json()["member"]["weight"]
        if self._is_otc:
            self.settle()
        return Reply.json({"member": self._describe(member)})

    def _page(self, marker: str | None) -> dict[str, Any]:
        """Octavia's pages are as short as an operator can make them. One of OTC's holds a whole pool."""
        members = [self._describe(member) for member in self._members.values()]
        if self._is_otc:
            return {"members": members}
        page = members[list(self._members).index(marker) + 1 if marker else 0 :][:1]
        return {"members": page, "members_links": [{"rel": "next", "href": f"?marker={it['id']}"} for it in page]}

    def _describe(self, member: dict[str, Any]) -> dict[str, Any]:
        if self._is_otc:
            return member
        # The new weight shows before the balancer has it.
        weight = self._pending.get(member["id"], member["weight"])
        return member | {
            "weight": weight,
            "provisioning_status": "PENDING_UPDATE" if member["id"] in self._pending else "ACTIVE",
        }
