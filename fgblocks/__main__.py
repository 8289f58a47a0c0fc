"""The `fgblocks` command, also as `python -m fgblocks` for torchrun."""

import sys


def main() -> None:
    try:
        from .cli.app import app

        app(prog_name="fgblocks")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: {error}. The commands need fgblocks' extra 'cli'; export also needs 'export', "
            "check 'testing', clips 'video', and embeddings from triples or text 'knowledge'."
        )


if __name__ == "__main__":
    main()
