"""Records a plain PyTorch loop. Private: it has no callback, and `_auto` installs its hooks."""
