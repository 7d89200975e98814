"""Commands that a launcher can either run, or print as equivalent Bash for `--dry-run`."""

import dataclasses
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kh_jax.errors import UserError

# These ShellCheck rules treat a quoted `$`, `~`, backslash or curly quote as a typo. In these scripts, such
# characters come from the user's arguments.
HEADER = "#!/bin/bash\n# shellcheck disable=SC1003,SC1112,SC2016,SC2088\n"


def quote(word: str) -> str:
    """Quotes a word for Bash, on one line: sbatch refuses a script that holds a carriage return."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{''.join(escaped)}'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.splitlines())


def required_variables(names: Iterable[str]) -> str:
    """Returns lines for a dry run's script, which stop it unless the `--env` variables `names` are set."""
    return "".join(
        f': "${{{name}?Export it first. A dry run leaves the values of --env out of its script.}}"\n'
        for name in names
    )


def require(program: str, fix: str) -> None:
    if shutil.which(program) is None:
        raise UserError(f"{program} is not on PATH. {fix}, or add --dry-run to see what would be run.")


@dataclasses.dataclass(frozen=True)
class Command:
    """A program's arguments, with its standard input and its secret environment variables.

    `stdin` must be empty or end in a newline. The values of `secrets` are never printed.
    """

    words: Sequence[str]
    stdin: str = ""
    secrets: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        # Unlike `join`, this keeps line breaks, so that a script given as an argument can be read.
        line = shlex.join(self.words)
        if not self.stdin:
            return line
        return f"{line} <<'KH_JAX_END'\n{self.stdin}KH_JAX_END"

    def run(self, **options: Any) -> subprocess.CompletedProcess[str]:
        if self.secrets:  # The program is looked up first, because one of the secrets may replace PATH.
            options |= {"env": {**os.environ, **self.secrets}, "executable": shutil.which(self.words[0])}
        return subprocess.run(self.words, input=self.stdin, encoding="utf-8", errors="replace", **options)

    def check(self, folder: Path | None = None) -> str:
        """Runs the command and returns its stdout, or raises `UserError`. Its stderr goes to the user."""
        result = self.run(stdout=subprocess.PIPE, cwd=folder)
        if result.returncode:
            raise UserError(
                f"This failed with status {result.returncode}, for the reason above: {join(self.words)}"
            )
        return result.stdout
