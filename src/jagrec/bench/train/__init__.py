"""`jagrec bench train`: whole steps of a DLRM, with each contender in processes of its own."""
