"""Earlier releases of kproxy, and other versions of nft."""

import compileall
import subprocess
import sys
from pathlib import Path

from hack.testbed import SetupError, binaries

# The commit that released each layout of the rules.
LAYOUTS = {1: "77e7ad7", 2: "2093254"}
# Debian's releases by their nft. `make test` unpacks them.
NFT_SUITES = {"0.9.8": "bullseye", "1.0.6": "bookworm", "1.1.3": "trixie"}


def install_kproxy(commit: str, folder: Path) -> list[str]:
    """Unpack a commit from git history; return what makes a `kproxy` command run that code."""
    git = ["git", "-c", "safe.directory=*", "-C", str(Path(__file__).parents[2])]
    archive = subprocess.run([*git, "archive", commit, "kproxy"], capture_output=True, check=False)
    if archive.returncode:
        raise SetupError(f"this checkout lacks commit {commit}; run `git fetch --unshallow`")
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder / "kproxy", quiet=2)
    return ["env", f"PYTHONPATH={folder}", sys.executable]


def nft(version: str) -> list[str]:
    """The command for that version, with its own libraries."""
    root = binaries.CACHE / f"nft-{NFT_SUITES[version]}"
    loaders = [*root.glob("lib/*/ld-linux*"), *root.glob("usr/lib/*/ld-linux*")]
    if not loaders:
        raise SetupError(f"nft {version} is missing; `make test` fetches it")
    libraries = ":".join(str(root / lib / loaders[0].parent.name) for lib in ("lib", "usr/lib"))
    return [str(loaders[0]), "--library-path", libraries, str(root / "usr/sbin/nft")]
