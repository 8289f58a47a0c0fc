"""Second-order pooling for fgblocks. Its public surface is its three spec names."""
