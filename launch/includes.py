"""Chooses which of the user's files `--include` sends to the hosts.

The files end up in an archive on other machines, or in an image in a registry. So from a folder, only the
files that git would track are sent. Hidden files are left out, and so is a link whose target is not sent. A
file that looks like a credential is an error.
"""

import fnmatch
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kh_jax.errors import UserError

_CREDENTIAL_NAMES = """
    id_rsa id_dsa id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx *.tfstate *.env
    *credentials *credentials*.json *service?account*.json *secret*.json *secret*.y*ml *secret*.toml
    secret*.txt kubeconfig* netrc token *_token *.token token.txt *_token.txt
""".split()  # noqa: SIM905
# Private keys, Google's and Amazon's key files, and the tokens of Hugging Face and GitHub.
_CREDENTIAL_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY|\"type\":\s*\"(service_account|authorized_user)\""
    rb"|(?i:aws_secret_access_key)\W{1,5}[\w/+]{40}|\b(AKIA[A-Z0-9]{16}|hf_[A-Za-z]{34}|ghp_[A-Za-z0-9]{36})\b"
)
_MAX_BYTES_SEARCHED, _MIN_SECRET_LENGTH = 1 << 20, 12

log = logging.getLogger(__name__)


def included_files(locations: Sequence[str], env_values: Iterable[str]) -> list[Path]:
    """Returns the files to send for `locations`, relative to the current folder.

    A file that `locations` names directly is always sent. Any other file counts as a credential if it
    contains one of `env_values`, the values of `--env`. Values that are short, or are paths or URLs, are not
    searched for.
    """
    secrets = [
        os.fsencode(value)
        for value in env_values
        if len(value) >= _MIN_SECRET_LENGTH and not re.match(r"\w+://|[./~]", value)
    ]
    paths = list(map(_checked_path, locations))
    named = {path for path in paths if not path.is_dir()}
    in_folders = {file for path in paths if path.is_dir() for file in _trackable_files(path)} - named
    # git's index may still list a file whose folder has become a link.
    links = {
        file for file in in_folders if file.is_symlink() or not file.resolve().is_relative_to(Path.cwd())
    }
    files = in_folders - links
    targets = {file.resolve() for file in files | named}
    for link in sorted(links):
        if sent_through_link := {file for file in (link, *link.rglob("*")) if file.resolve() in targets}:
            files |= sent_through_link
        else:
            log.warning(
                "--include leaves out the link %s, whose target is not among the files that are sent.", link
            )
    if suspects := sorted(str(file) for file in files - named if _looks_like_credential(file, secrets)):
        raise UserError(
            f"These files look like credentials, so nothing was sent: {', '.join(suspects)}. Add them to "
            ".gitignore, or include less. To send one all the same, name it in an --include of its own."
        )
    return sorted(files | named)


def _checked_path(location: str) -> Path:
    path = Path(os.path.normpath(location))
    if path.is_absolute() or ".." in path.parts:
        raise UserError(
            f"Cannot include {location}: it would have another path on the hosts. Give a relative path "
            "inside the current folder."
        )
    if not path.exists():
        raise UserError(f"Cannot include {location}: there is no such file or folder.")
    if not path.resolve().is_relative_to(Path.cwd().resolve()):
        raise UserError(f"Cannot include {location}: it is a link that leads outside the current folder.")
    return path


def _trackable_files(folder: Path) -> Iterator[Path]:
    """Yields the files and links in `folder` that git does not ignore, except hidden ones.

    A folder that is in no repository, or that its repository ignores as a whole, is listed as if it were a
    repository of its own.
    """
    if not shutil.which("git"):
        raise UserError(f"Including the folder {folder} needs git, to leave out what it ignores. Install it.")

    def git(*words: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True)

    with tempfile.TemporaryDirectory() as empty_repository:
        repository_options = []
        if git("check-ignore", "--quiet", ".").returncode != 1:
            git("init", "--bare", empty_repository)
            repository_options = [f"--git-dir={empty_repository}", "--work-tree=."]
        listed = git(*repository_options, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed.returncode:
        raise UserError(f"git cannot list {folder}: {os.fsdecode(listed.stderr).strip()}")
    for name in filter(None, os.fsdecode(listed.stdout).split("\0")):
        # Hidden files are where credentials, histories and virtual environments live.
        if any(part.startswith((".", "__pycache__")) for part in Path(name).parts):
            continue
        if (entry := folder / name).is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir() and entry != folder:  # git lists a nested repository as one entry.
            yield from _trackable_files(entry)


def _looks_like_credential(file: Path, secrets: Sequence[bytes]) -> bool:
    name = file.name.lower()
    if not name.endswith(".pub") and any(fnmatch.fnmatch(name, pattern) for pattern in _CREDENTIAL_NAMES):
        return True
    with file.open("rb") as opened:
        start = opened.read(_MAX_BYTES_SEARCHED)
    return bool(_CREDENTIAL_TEXT.search(start)) or any(secret in start for secret in secrets)
