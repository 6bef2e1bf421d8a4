"""Any Gymnasium env behind a socket. docs/protocol.md specifies the wire format."""
