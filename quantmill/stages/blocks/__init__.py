"""A graph as consecutive blocks, each run from the cached results of those before it."""

from quantmill.stages.blocks.cache import ActivationCache, activation_cache
from quantmill.stages.blocks.driver import walk
from quantmill.stages.blocks.partition import Block, find_blocks, with_inner_nodes
from quantmill.stages.blocks.streams import STUDENT, TARGET, TEACHER, Streams

__all__ = [
    "STUDENT",
    "TARGET",
    "TEACHER",
    "ActivationCache",
    "Block",
    "Streams",
    "activation_cache",
    "find_blocks",
    "walk",
    "with_inner_nodes",
]
