"""The spec language, the block contract and the registry."""
