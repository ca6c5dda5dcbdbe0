"""The tensordicts and the non-tensor data of a view that has text."""
