"""A kernel's rule, and the layouts that follow from it. Nothing here communicates."""
