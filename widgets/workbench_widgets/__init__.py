"""Panels for JupyterLab. Whatever a panel does is a public call of `workbench`, which never imports this package."""

from .browser import ArtifactBrowser
from .dashboard import Dashboard
from .feature_browser import FeatureBrowser
from .panel import Workbench

__all__ = ["ArtifactBrowser", "Dashboard", "FeatureBrowser", "Workbench"]
