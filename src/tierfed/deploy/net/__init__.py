"""Signed HTTPS: routes, servers, clients and the store."""
