"""What all tabular sources share: schema inference, nested columns, partition keys and conversion."""
