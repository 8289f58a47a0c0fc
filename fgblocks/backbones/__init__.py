"""Networks of any library as modules from images to a feature map, and to taps beside it."""
