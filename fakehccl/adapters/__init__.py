"""Frameworks on emulated ranks. Importing this package loads none of them."""
