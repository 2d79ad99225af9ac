"""Shared memory: arrays that are allocated once, and the segments that dead jobs leave."""
