"""Learning early answers from a stream, for `earlyvote.online`."""
