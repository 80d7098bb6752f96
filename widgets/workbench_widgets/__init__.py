"""Panels for JupyterLab. Whatever a panel does is a public call of `workbench`, which never imports this package."""

from .panel import Workbench

__all__ = ["Workbench"]
