"""Metrics: one number for each sample, from the model's logits."""

from .calls import any_of, kl_divergence, log_prob, logit, logit_diff, loss, prob
from .formulas import Formula
from .own import AnyMetric, Metric, as_formula, scorer_for

__all__ = [
    "AnyMetric",
    "Formula",
    "Metric",
    "any_of",
    "as_formula",
    "kl_divergence",
    "log_prob",
    "logit",
    "logit_diff",
    "loss",
    "prob",
    "scorer_for",
]
