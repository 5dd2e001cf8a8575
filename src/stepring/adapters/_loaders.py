"""What a PyTorch loader says of its batches."""


def loader_rows(loader: object) -> int:
    """The batch size of a `DataLoader` or its iterator, or 0 if it does not say."""
    rows = getattr(getattr(loader, "_index_sampler", None), "batch_size", 0)
    return rows if type(rows) is int and 0 < rows < 1 << 32 else 0
