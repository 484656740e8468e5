"""From a loss to each layer's input and output-gradient moments."""
