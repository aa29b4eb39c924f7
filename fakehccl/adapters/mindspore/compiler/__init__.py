"""MindSpore's sharding compiler, run for one rank with no Ascend and no CANN."""
