"""The dense layout, on either device, and other tools' exports."""
