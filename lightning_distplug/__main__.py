"""The `distplug` command, which `python -m lightning_distplug` runs too."""

from lightning_distplug.cli import main

if __name__ == "__main__":
    main()
