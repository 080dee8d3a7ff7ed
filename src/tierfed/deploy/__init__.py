"""Drivers for the field: HTTPS servers, their stores and the device agent."""
