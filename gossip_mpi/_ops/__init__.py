"""Operations between ranks: collectives, neighbor operations, windows and averaging."""
