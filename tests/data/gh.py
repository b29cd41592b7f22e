"""A stand-in for the few commands of `gh` that the release workflow runs.

Releases and the Pages site are folders under $SERVED. The rest is in $SERVED/github.json.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SERVED = Path(os.environ["SERVED"])
STATE = SERVED / "github.json"


def answer(content, options):
    if "--jq" in options:
        query = options[options.index("--jq") + 1]
        subprocess.run(["jq", "-r", query], input=json.dumps(content), text=True, check=True)


def described(asset):
    return {
        "name": asset.name,
        "digest": f"sha256:{hashlib.sha256(asset.read_bytes()).hexdigest()}",
    }


def release(state, verb, tag, *options):
    assets = SERVED / os.environ["GH_REPO"] / "releases/download" / tag
    if (tag in state["releases"]) == (verb == "create"):
        sys.exit("release exists" if verb == "create" else "release not found")
    match verb, *options:
        case "create", *_:
            state["releases"][tag] = {"draft": "--draft" in options, "prerelease": False}
        case "view", *_:
            answer({"assets": [described(each) for each in assets.glob("*")]}, options)
        case "upload", *files if not any((assets / file).exists() for file in files):
            assets.mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copy(file, assets)
        case "download", "--pattern", name, "--output", "-":
            sys.stdout.buffer.write((assets / name).read_bytes())
        case "edit", "--draft=false", *rest:
            state["releases"][tag]["draft"] = False
            state["releases"][tag]["prerelease"] |= "--prerelease" in rest
        case _:
            sys.exit(f"refused: {verb} {options}")


def pages(state, *words):
    """A push deploys nothing here. Only a request does."""
    site, path = SERVED / "pages", f"repos/{os.environ['GITHUB_REPOSITORY']}/pages"
    if not state["pages"]:
        sys.exit("Not Found (HTTP 404)")
    if words[:3] == ("--method", "POST", f"{path}/builds"):
        origin = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}"
        shutil.rmtree(site, ignore_errors=True)
        subprocess.run(["git", "clone", "-q", "--branch", "gh-pages", origin, site], check=True)
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=site, text=True)
        state["builds"].append({"status": "built", "commit": commit.strip()})
    else:
        answer({path: state["pages"], f"{path}/builds": state["builds"]}[words[0]], words)


if __name__ == "__main__":
    known = json.loads(STATE.read_text())
    with (SERVED / "calls").open("a") as calls:
        print(*sys.argv[1:], file=calls)
    commands = {"release": release, "api": pages, "auth": lambda *words: None}
    commands[sys.argv[1]](known, *sys.argv[2:])
    STATE.write_text(json.dumps(known))
