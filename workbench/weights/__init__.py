"""Offloading: which tier holds each weight, and how it arrives in time.

A weight that does not fit is replaced by a `Streamed` tensor, which fetches its values whenever torch computes with it.
So offloading knows nothing of architectures, and backward passes stream as forward passes do. The way down is
`offload` -> `plan`; `streamed` -> `streamer` -> `slots` -> `checkpoint`. `experts` brings single experts.
`neurons` and `predictor` hold the one approximate way to run, which reads only the rows of active neurons.
"""
