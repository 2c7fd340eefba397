"""The cluster logic on gRPC: `Peer` as a client and as a service."""
