"""Runs: a folder named by a config, with an append-only log and immutable artifacts.

The way down is `run` -> `attempt` -> `writer` -> `log`; the way up is `saved` -> `history` -> `log`. Only `sharing`
knows of ranks. Only `watch`, `statistics` and `trainer` import torch, so runs can be listed and read without it.
"""
