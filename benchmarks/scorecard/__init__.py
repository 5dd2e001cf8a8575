"""Examines the diagnosis on runs whose cause and loss are known.

The runs are made, and their truth worked out, with no part of stepring's readers.
"""
