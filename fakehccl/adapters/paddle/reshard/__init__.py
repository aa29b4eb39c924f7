"""The communication that Paddle's C++ makes when a distributed tensor changes its layout."""
