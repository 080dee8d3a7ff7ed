"""The parties of a federation: the cloud, edges, devices and operators."""
