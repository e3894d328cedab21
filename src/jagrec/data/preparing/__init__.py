"""From files to memory-mapped examples, in bounded memory."""
