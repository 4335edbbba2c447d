"""The two ways to recognize speech: Whisper writes tokens one by one, and CTC labels each frame."""
