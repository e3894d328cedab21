"""Routes that are made a batch ahead."""

from jagrec.engine.tickets import with_tickets as with_prefetched_routes

__all__ = ["with_prefetched_routes"]
