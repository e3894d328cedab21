"""What this host has, and how a process makes the most of it. It does not import torch."""
