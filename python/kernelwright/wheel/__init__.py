"""Repair, stamp and judge wheels."""
