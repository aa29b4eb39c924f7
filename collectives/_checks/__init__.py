"""Rules that real backends impose and a CPU would not, for any adapter to apply."""
