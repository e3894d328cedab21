"""From raw 64-bit ids to rows: by hash, by multi-probe hashing, or through a sorted list."""
