"""Where each channel's vectors lie in the one buffer that a batch's exchanges use."""

import numpy as np
from torch import Tensor

from jagrec.comm.codecs import Codec
from jagrec.comm.communicator import Communicator
from jagrec.engine.runs import starts_of, totals_by
from jagrec.engine.sharded.wiring import Wiring

Parcels = tuple[np.ndarray, np.ndarray]  # The size of each, and the rank at its other end.


class Hop:
    """One all-to-all, whose part of the buffer is [for the others | own | from the others].

    What a rank sends to itself is written and read in the same place. Parcels between two ranks
    keep their order. Gradients take the same way back.
    """

    def __init__(self, wiring: Wiring, given: Parcels, taken: Parcels, start: int) -> None:
        me = wiring.rank
        self._sent, self._received = (totals_by(r, n, wiring.size) for n, r in (given, taken))
        own = int(self._sent[me])
        self._sent[me] = self._received[me] = 0
        own_start = start + int(self._sent.sum())
        self.end = own_start + own + int(self._received.sum())
        self._outgoing = slice(start, own_start)
        self._own = slice(own_start, own_start + own)
        self._incoming = slice(own_start + own, self.end)
        to_others = start + starts_of(self._sent)
        from_others = own_start + own + starts_of(self._received)
        to_others[me] = from_others[me] = own_start
        self.given_at, self.taken_at = _place(given, to_others), _place(taken, from_others)

    def forward(self, ranks: Communicator, stage: str, buffer: Tensor, codec: Codec) -> None:
        ends = buffer[self._outgoing], self._sent, buffer[self._incoming], self._received
        codec.exchange(ranks, stage, *ends)

    def backward(self, ranks: Communicator, stage: str, buffer: Tensor, codec: Codec) -> None:
        ends = buffer[self._incoming], self._received, buffer[self._outgoing], self._sent
        codec.exchange(ranks, stage, *ends)

    def own(self, buffer: Tensor) -> Tensor:
        return buffer[self._own]


class Traffic:
    """The hop from owners to relays, if any rank needs it, and the hop to the sources.

    A replica's vectors come from the source's own copy, while its gradients go to every copy.
    """

    def __init__(
        self,
        wiring: Wiring,
        bags: np.ndarray,
        served: np.ndarray,
        asked: np.ndarray,
        granule: int,
        backward: bool,
    ) -> None:
        """bags is [sources, feeds]. Vectors: served[source, my channel], and asked[channel]."""
        channels, bundles, mine, me = wiring.channels, wiring.bundles, wiring.mine, wiring.rank
        sources = np.arange(wiring.size)[:, None]

        def sizes(vectors: np.ndarray, widths: np.ndarray) -> np.ndarray:
            return -(-vectors * widths // granule) * granule

        self.serves = (served > 0) & ((channels.is_replica[mine] == 0) | (sources == me) | backward)
        is_relayed = (bags[:, channels.feature[mine]] > 0) & (channels.bundle[mine] >= 0)
        is_relayed &= wiring.is_far[:, None]
        mine_sizes = sizes(served * self.serves, channels.width[mine])
        here = wiring.bundles_here
        self.relayed_bags = np.zeros((wiring.size, len(here)), np.int64)
        self.relayed_bags[wiring.served] = bags[wiring.served][:, bundles.feature[here]]
        given = np.hstack([mine_sizes * ~is_relayed, sizes(self.relayed_bags, bundles.width[here])])

        # What reaches me as a source: a parcel for each channel, and then for each bundle.
        is_direct = ~((bags[me, channels.feature] > 0) & (channels.bundle >= 0) & channels.is_far)
        is_direct &= (channels.is_replica == 0) | (channels.owner == me) | backward
        self.vectors = np.concatenate(
            [asked * is_direct, bags[me, bundles.feature] * bundles.is_far]
        )
        taken = sizes(self.vectors, np.concatenate([channels.width, bundles.width]))
        senders = np.concatenate([channels.owner, bundles.relay])
        self.last = Hop(wiring, _parcels(given, sources), (taken, senders), start=0)
        self.served_at, self.relayed_at = np.hsplit(self.last.given_at, [len(mine)])

        self.first = None
        if bags[:, bundles.feature].any():
            members = wiring.bundled_here
            arriving = sizes(
                bags[wiring.served][:, channels.feature[members]], channels.width[members]
            )
            leaving = _parcels(mine_sizes * is_relayed, wiring.relay_here[:, None])
            self.first = Hop(
                wiring, leaving, _parcels(arriving, channels.owner[members]), self.last.end
            )
            self.served_at = np.where(is_relayed, self.first.given_at, self.served_at)
        self.size = (self.first or self.last).end


def _parcels(sizes: np.ndarray, ranks: np.ndarray) -> Parcels:
    return sizes, np.broadcast_to(ranks, sizes.shape)


def _place(parcels: Parcels, message_starts: np.ndarray) -> np.ndarray:
    sizes, ranks = (array.ravel() for array in parcels)
    order = ranks.argsort(kind="stable")
    places = np.empty_like(sizes)
    places[order] = starts_of(sizes[order])
    shifts = message_starts - starts_of(totals_by(ranks, sizes, len(message_starts)))
    return (places + shifts[ranks]).reshape(parcels[0].shape)
