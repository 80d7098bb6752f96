"""Reads sparsify's folders, each of which is named after the module that it was trained on."""

import re

from ..dictionary import Dictionary
from .hook_names import place_of_module
from .stored import Folder, Stored, chosen, require_known, require_sizes, require_weights

OPTIONS, WEIGHTS = "cfg.json", "sae.safetensors"
OF_TRAINING = "config.json"  # in the folder above

_READ = ("activation", "d_in", "expansion_factor", "k", "num_latents", "signed", "skip_connection", "transcode")


def read(folder: Folder) -> Stored:
    options, weights = folder.options(OPTIONS), folder.weights(WEIGHTS)
    require_known(options, (*_READ, "multi_topk", "normalize_decoder"))
    chosen(options, "activation", "topk")
    chosen(options, "signed", False)
    if options.get("k") is None:
        raise ValueError(f"Its {OPTIONS} gives no k.")
    has_skip = bool(options.get("skip_connection"))
    require_weights(weights, ["encoder.weight", "encoder.bias", "W_dec", "b_dec", *["W_skip"] * has_skip])
    module = Dictionary(
        weights["encoder.weight"].T,
        weights["encoder.bias"],
        weights["W_dec"],
        weights["b_dec"],
        k=options["k"],
        W_skip=weights["W_skip"].T if has_skip else None,
        subtracts_bias=not options.get("transcode"),
    )
    require_sizes(module, options.get("d_in"), options.get("num_latents"))
    is_transcoder = options["transcode"] if "transcode" in options else has_skip or _was_transcoding(folder)
    trained_on = re.sub(r"/seed\d+$", "", folder.label).rpartition("/")[2]
    return Stored(module, place_of_module(trained_on, is_transcoder), is_transcoder)


def _was_transcoding(folder: Folder) -> bool:
    """Early versions said so only among the settings of the training."""
    above = Folder(folder.path.parent, folder.label)
    return (above.path / OF_TRAINING).exists() and bool(above.options(OF_TRAINING).get("transcode"))
