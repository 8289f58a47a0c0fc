"""Any timm or torchvision classifier as a module from images to a feature map."""
