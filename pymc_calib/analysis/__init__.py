"""What a result answers: emulation, prediction, validation, sensitivity and next runs."""
