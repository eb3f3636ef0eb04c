"""Adapts our routing to Ray's experimental request-router API, and holds no logic of its own."""

import time

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from sayso.operation.patching import require_names
from sayso_cluster.gateway.roster import offer

# A replica that Ray cannot reach, or that is full, holds a request this long before any other may take it.
PATIENCE_SECONDS = 2.0

require_names(RequestRouter, "should_backoff", "update_replicas", "on_request_routed")


class StateRouter(RequestRouter):
    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        offer(self._deployment_id, [replica.replica_id.unique_id for replica in replicas])
        super().update_replicas(replicas)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        ticket = pending_request.kwargs.get("ticket")
        if ticket is None:
            return [candidate_replicas]
        if not pending_request.metadata._by_reference:
            # Over gRPC, word that a replica has accepted a call comes only with its answer.
            ticket.is_sent = lambda: pending_request.future.done()
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        is_impatient = time.time() - pending_request.created_at > PATIENCE_SECONDS
        # One replica, not a ranking: Ray would move down it whenever a queue probe took over 0.1 s.
        return [[replicas[ticket.place(frozenset(replicas), elsewhere=is_impatient)]]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: object, result: object) -> None:
        if ticket := pending_request.kwargs.get("ticket"):
            ticket.accepted = True
