"""Runs: a folder named by a config, with an append-only log and immutable artifacts.

The way down is `run` -> `writer` -> `log`; the way up is `saved` -> `log` -> `history`. Only `watch`, `statistics` and
`trainer` import torch, so runs can be listed and read without it.
"""
