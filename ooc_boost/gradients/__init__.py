"""The state of each training row: margins, gradients, their quantization and row sampling."""
