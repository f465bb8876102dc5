"""Loading models, adapting them, and saving them so that they load again."""
