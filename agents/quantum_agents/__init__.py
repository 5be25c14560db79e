"""The host agent: it makes one host look as the server says it should."""
