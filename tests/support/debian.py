"""Unpacks Debian's packages in build/, so that a driver can be tested without other programs seeing it."""

import os
import subprocess

from tests.support.c_runner import ROOT

BUILD = (ROOT / "build").resolve()


def unpack(home, packages, architecture=None, release=None):
    """Fills `home`/root with the packages and all that they need. The defaults are those of this system."""
    for folder in ("lists/partial", "archives/partial", "root"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "status").touch()
    settings = {
        "APT::Sandbox::User": "root",
        "Dir::State::lists": home / "lists",
        "Dir::State::status": home / "status",
        "Dir::Cache": home,
        "Dir::Cache::archives": home / "archives",
        "Debug::NoLocking": 1,
    }
    if architecture:
        settings |= {"APT::Architecture": architecture, "APT::Architectures::": architecture}
    if release:
        (home / "sources.list").write_text(f"deb {_mirror()} {release} main\n")
        settings |= {"Dir::Etc::SourceList": home / "sources.list", "Dir::Etc::SourceParts": "-"}
    apt = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
    system = home / "root"
    for package in (home / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, system], check=True)
        package.unlink()
    for link in (path for path in system.rglob("*") if path.is_symlink() and path.readlink().is_absolute()):
        target = system / link.readlink().relative_to("/")
        link.unlink()
        link.symlink_to(os.path.relpath(target, link.parent))


def _mirror():
    """The one from which this system gets its own release."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return subprocess.run(query, check=True, capture_output=True, text=True).stdout.split()[0]
