"""Turns a PyTorch model and its loss into a plan. This is the only part of plans that needs PyTorch."""

from tierfed.learn.plans.export.assembly import export_plan

__all__ = ["export_plan"]
