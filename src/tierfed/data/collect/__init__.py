"""Gathers readings from MQTT and OPC UA into a store that reads as a table."""
