"""The spec language, the block contract, the registry and the containers."""
