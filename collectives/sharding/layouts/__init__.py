"""Meshes, layouts and boxes: values that describe a cut, and never communicate."""
