"""Which of the user's files `--include` sends to the hosts.

They end up in an archive on other machines, or in an image in a registry. So a folder gives only what git
would track, and never a hidden file, a link's outside target or a credential.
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
_BYTES_SEARCHED, _SHORTEST_SECRET = 1 << 20, 12

log = logging.getLogger(__name__)


def included_files(locations: Sequence[str], values: Iterable[str] = ()) -> list[Path]:
    """Relative to the current folder. A file that is named by itself is sent whatever it holds. `values` are
    those of `--env`: a file that holds one counts as a credential, unless it is short or a path."""
    secrets = [
        os.fsencode(x) for x in values if len(x) >= _SHORTEST_SECRET and not re.match(r"\w+://|[./~]", x)
    ]
    places = list(map(_checked, locations))
    named = {place for place in places if not place.is_dir()}
    found = {file for place in places if place.is_dir() for file in _tracked(place)} - named
    # git's index may still list a file whose folder has become a link.
    links = {file for file in found if file.is_symlink() or not file.resolve().is_relative_to(Path.cwd())}
    files = found - links
    targets = {file.resolve() for file in files | named}
    for link in sorted(links):
        if reached := {file for file in (link, *link.rglob("*")) if file.resolve() in targets}:
            files |= reached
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


def _checked(location: str) -> Path:
    place = Path(os.path.normpath(location))
    if place.is_absolute() or ".." in place.parts:
        raise UserError(
            f"Cannot include {location}: it would have another path on the hosts. Give a relative path "
            "inside the current folder."
        )
    if not place.exists():
        raise UserError(f"Cannot include {location}: there is no such file or folder.")
    if not place.resolve().is_relative_to(Path.cwd().resolve()):
        raise UserError(f"Cannot include {location}: it is a link that leads outside the current folder.")
    return place


def _tracked(folder: Path) -> Iterator[Path]:
    """A folder that is in no repository, or that its repository ignores as a whole, is listed as if it were a
    repository of its own."""
    if not shutil.which("git"):
        raise UserError(f"Including the folder {folder} needs git, to leave out what it ignores. Install it.")

    def git(*words: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *words], cwd=folder, capture_output=True)

    with tempfile.TemporaryDirectory() as empty:
        own = []
        if git("check-ignore", "--quiet", ".").returncode != 1:
            git("init", "--bare", empty)
            own = [f"--git-dir={empty}", "--work-tree=."]
        listed = git(*own, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed.returncode:
        raise UserError(f"git cannot list {folder}: {os.fsdecode(listed.stderr).strip()}")
    for name in filter(None, os.fsdecode(listed.stdout).split("\0")):
        # Hidden files are where credentials, histories and virtual environments live.
        if any(part.startswith((".", "__pycache__")) for part in Path(name).parts):
            continue
        if (entry := folder / name).is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir() and entry != folder:  # Another repository.
            yield from _tracked(entry)


def _looks_like_credential(file: Path, secrets: Sequence[bytes]) -> bool:
    name = file.name.lower()
    if not name.endswith(".pub") and any(fnmatch.fnmatch(name, pattern) for pattern in _CREDENTIAL_NAMES):
        return True
    with file.open("rb") as opened:
        start = opened.read(_BYTES_SEARCHED)
    return bool(_CREDENTIAL_TEXT.search(start)) or any(secret in start for secret in secrets)
