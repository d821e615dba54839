"""What an operator can see and do, whichever way they come in."""
