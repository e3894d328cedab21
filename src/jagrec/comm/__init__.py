"""Communication between ranks: process groups, collectives, shared memory and wire codecs."""
