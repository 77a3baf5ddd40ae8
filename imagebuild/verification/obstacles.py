"""Tells from a program's last words that it lacked what verification's container never has."""

import re
from typing import Final

from imagebuild.diagnosis.reader import explain_text
from imagebuild.model.finding import Cause

GPU: Final = "a GPU"
_GPU_WORD: Final = r"\b(gpus?|cuda|nvidia|accelerator)\b"
# These stop an import too. The patterns are wide, since a missed fault is the lesser harm.
_OF_THE_HOST: Final = {
    GPU: (
        rf"\b(no|requires?|needs?|without|only)\b[^\n'\"/]{{0,30}}{_GPU_WORD}(?! toolkit)",
        rf"{_GPU_WORD}[^\n'\"/]{{0,30}}(not available|unavailable|required|not found|not detected)",
        r"cuda\.is_available\(\)|torch/cuda/__init__|nvidia-smi|NVMLError",
        r"invalid device (id|ordinal)",
        r"failed to infer device type|unable to initialize backend '(cuda|gpu)|unknown backend",
    ),
    "the network": (
        r"name resolution|name or service not known|network is unreachable|gaierror|URLError",
        r"could(n't| not) (connect|resolve|reach|translate host)|max retries exceeded",
        r"Connect(ion)?(Refused)?Error|connection (refused|error)|ServerSelectionTimeout",
        r"offline ?mode|HF_HUB_OFFLINE|LocalEntryNotFound|outgoing traffic|internet connection",
        r"(failed|unable) to (download|fetch|connect)|download(ing)?\b.{0,80}\bfail",
    ),
    "a display": (r"(?-i:\bDISPLAY\b|\bX (connection|server))|Qt platform plugin",),
}
# These stop a program, and are no excuse for a missing module.
_OF_THE_RUN: Final = {
    "arguments": (r"arguments? (are|is) required|missing (option|argument)|must have a value",),
    "a variable or a secret": (
        r"(?-i:KeyError: '[A-Z][A-Z0-9_]+')|environ|env(ironment)?[ _]var|field required",
        r"api[ _-]?key|\btoken\b|secret|credential|password|not (set|configured)|'NoneType'",
        r"must be (set|provided|specified)|unbound variable|(?-i:\b[Ss]et [A-Z][A-Z0-9_]{3,})",
    ),
    "a file that a mount would supply": (
        r"FileNotFound|NotADirectory|no such file|NO_?SUCH_?FILE|HFValidationError",
        r"does(n't| not) (exist|appear)|is not a (valid )?(directory|file|folder)",
        r"(file|model|path|weight|checkpoint|dir|folder|config|data).{0,80}(not found|missing)",
        r"\b(no|missing|find|load|open)\b.{0,30}\b(file|model|weight|checkpoint|config|dataset)",
        r"os\.path\.(exists|isfile|isdir)|\.(exists|is_file|is_dir)\(\)",
    ),
    "more memory": (r"killed by SIGKILL|exit status 137|MemoryError",),
}
_EXCEPTION = re.compile(r"^[\w.]*(Error|Exception|Exit)\b(: .*)?$", re.MULTILINE)
_ABOUT_CODE: Final = ("ModuleNotFoundError", "ImportError", "SyntaxError", "IndentationError")


def obstacle_to_import(error: str, log: str = "") -> str:
    """Return what an import lacked, such as "a GPU", or else an empty text."""
    if any(finding.cause is Cause.NO_GPU_ACCESS for finding in explain_text(error)):
        return GPU
    if re.search(r"No module named|cannot import name|cannot open shared|undefined symbol", error):
        return ""
    if error.startswith(("AttributeError: module", *_ABOUT_CODE)):
        return _first_match(_OF_THE_HOST, error)
    return _first_match(_OF_THE_HOST, error) or _first_match(_OF_THE_HOST, log)


def obstacle_to_program(error: str, log: str) -> str:
    """Return what a program lacked that ended with this error and log, or else an empty text."""
    found = obstacle_to_import(error)
    if found or error.startswith(_ABOUT_CODE) or "cannot open shared object" in error:
        return found
    # The error says most. A log may also hold complaints that the program got over.
    for text in (error, log):
        found = _first_match(_OF_THE_HOST, text) or _first_match(_OF_THE_RUN, text)
        if found:
            return found
    return obstacle_to_import(log)


def last_exception(log: str) -> str:
    """Return the line of the last Python exception in a log, if there is one."""
    lines = [found[0] for found in _EXCEPTION.finditer(log)]
    return lines[-1] if lines else ""


def _first_match(obstacles: dict[str, tuple[str, ...]], text: str) -> str:
    for obstacle, patterns in obstacles.items():
        if re.search("|".join(patterns), text, re.IGNORECASE):
            return obstacle
    return ""
