"""From files and frames to columns, inputs, targets, splits and batches."""
