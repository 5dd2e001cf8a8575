"""stepring beside other tools. benchmarks/test_peers.py runs each in a process of its own."""
