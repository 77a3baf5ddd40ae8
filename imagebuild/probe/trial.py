"""The script that tries imports in a fresh Python: `python -c TEXT REQUEST_FILE RESULTS_FILE`.

It imports nothing of the probe, whose libraries could hide a clash of symbols. For each job it
writes a line of JSON for every failure, and then one that says that the job has ended.
"""

# ruff: noqa: PTH100, PTH123, SIM115 - it loads few modules, so as to hide no fault
import sys

if sys.path[:1] == [""]:  # a file in the working folder could shadow what follows
    del sys.path[0]

import ast
import copy
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import re
import signal
import traceback
import types
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set

Job = Dict[str, Any]  # the fields of `trials.Job`
_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STATEMENT_SECONDS = 5
_LOST_ATTRIBUTE = re.compile(r"module '?([\w.]+)'? has no attribute")
_FETCHES_CODE = re.compile(r"pip\b.{0,60}\binstall|git\b.{0,30}\b(clone|submodule)")
_DEPENDS_ON_THE_RUN = re.compile(r"cuda|gpu|device|environ|getenv|\bargs\b|argv", re.IGNORECASE)
_EXAMPLE = "<example>"


class AtWork(BaseException):
    """A script's statement has run for so long that it is doing the script's work."""


class Session:
    """Runs jobs one after another, and reports on them."""

    def __init__(self, request: Dict[str, Any], results: str) -> None:
        self.own_paths: List[str] = request["own_paths"]
        self.homes: Dict[str, str] = request["homes"]
        self.doubt = ""  # why an import that fails from now on may work in a real run
        self._results = open(results, "a", buffering=1)
        self._job: Job = {}
        self._pid = os.getpid()
        self._sought: Set[str] = set()
        # A package whose import has failed is left half made, and then fails in other ways.
        self._first_failures: Dict[str, Dict[str, Any]] = {}
        self._usual_path = list(sys.path)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Note a top-level module's name, and leave finding it to the others."""
        if path is None:
            self._sought.add(name)

    def run(self, job: Job) -> None:
        """Try one job."""
        sys.path[:] = [*job["path"], *self._usual_path]
        sys.argv[:] = [job["target"], *job["arguments"]]
        os.environ.update(job["environment"])
        self._job, self.doubt = job, job["doubt"]
        if job["folder"]:
            os.chdir(job["folder"])
        if job["runs_code"]:
            try:
                _load(job)
            except BaseException as error:
                self.report(error)
        if job["follows_imports"]:
            ImportsOnly(self).follow(job)
        self._write({"sought": sorted(self._sought)})

    def is_own(self, file: str) -> bool:
        """Return True for a file of the project."""
        file = file if file == _EXAMPLE else os.path.abspath(file)
        for path in (_EXAMPLE, *self.own_paths):
            is_inside = file == path or file.startswith(path.rstrip("/") + "/")
            if is_inside and "/site-packages/" not in file[len(path) :]:
                return True
        return False

    def watch_programs(self, event: str, arguments: Sequence[object]) -> None:
        """Note if the project starts a program that would fetch code. It is an audit hook."""
        if event in ("os.system", "subprocess.Popen") and _FETCHES_CODE.search(str(arguments[:2])):
            self.doubt = "it fetches code as it starts, which takes the network"

    def report(self, error: BaseException, is_real_run: bool = True) -> None:
        """Write a failure. Where only imports are followed, one that may be an artefact is not."""
        if isinstance(error, SystemExit) and isinstance(error.__context__, ImportError):
            error = error.__context__
        failure = self._describe(error)
        packages = failure.pop("importing")
        earlier = [self._first_failures[name] for name in packages if name in self._first_failures]
        if not is_real_run and earlier:
            failure = {**earlier[0], "place": failure["place"]}
        elif is_real_run or not _is_artefact(failure, self):
            for name in packages:
                self._first_failures[name] = failure
        else:
            return
        self._write({"failure": failure})

    def _describe(self, error: BaseException) -> Dict[str, Any]:
        causes = _causes_of(error)
        files, importing, place, doubt = [], [], "", self.doubt
        is_in_package = False  # whether the innermost module that was starting is not the project's
        for cause in causes:
            for frame, line in traceback.walk_tb(cause.__traceback__):
                file = frame.f_code.co_filename
                is_own = self.is_own(file) or frame.f_globals.get("__file__") == sys.argv[0]
                if is_own:
                    place = f"{file}:{line}"
                    doubt = doubt or _condition_at(file, line)
                elif not file.startswith("<"):
                    files.append(file)
                if frame.f_code.co_name == "<module>" and (is_own or not file.startswith("<")):
                    is_in_package = not is_own
                    if is_in_package:
                        importing.append(frame.f_globals.get("__name__", "").partition(".")[0])
        telling = [cause for cause in causes if _is_about_code(cause)]
        root = telling[-1] if telling else error
        if isinstance(root, SyntaxError) and root.filename and self.is_own(root.filename):
            place = f"{root.filename}:{root.lineno}"
        missing, asked = _what_is_absent(root)
        if missing in self.homes and not self._job["is_path_known"]:
            doubt = doubt or "it may be started with another PYTHONPATH"
        lacking = getattr(sys.modules.get(asked), "__file__", None) or ""
        if place.startswith(_EXAMPLE) and not files:
            doubt = doubt or "an example may name what the reader is to write"
        return {
            "error": f"{type(root).__name__}: {str(root).strip()[:6000]}",
            "log": "".join(traceback.format_exception(type(error), error, error.__traceback__)),
            "place": place,
            "files": files,
            "lacking": lacking,
            "missing": missing,
            "home": self.homes.get(missing, ""),
            "asked": asked,
            "is_about_code": bool(telling),
            "is_in_package": is_in_package and isinstance(error, Exception),
            "doubt": doubt,
            "importing": [*importing, asked.partition(".")[0]]
            if _is_half_made(root)
            else importing,
        }

    def _write(self, line: Dict[str, Any]) -> None:
        if os.getpid() != self._pid:  # the code under trial has forked
            os._exit(0)
        self._results.write(json.dumps(line) + "\n")


def _causes_of(error: BaseException) -> List[BaseException]:
    causes = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    return causes


def _is_half_made(error: BaseException) -> bool:
    """Return True if an error is about a module whose import has not ended."""
    return "partially initialized module" in str(error)


def _is_about_code(error: BaseException) -> bool:
    """Return True for an error that says that code is absent, unreadable or not Python."""
    if isinstance(error, (SyntaxError, PermissionError)):
        return str(error.filename).endswith(".py")
    if isinstance(error, AttributeError):
        return bool(_LOST_ATTRIBUTE.search(str(error)))
    return isinstance(error, ImportError)


def _what_is_absent(error: BaseException) -> List[str]:
    """Return the module that is not installed, and the module that lacks what was asked of it."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        parent = error.name.rpartition(".")[0]
        if getattr(sys.modules.get(parent), "__file__", None):
            return ["", parent]
        return [error.name, ""]
    if isinstance(error, ImportError) and "cannot import name" in str(error):
        return ["", error.name or ""]
    lost = _LOST_ATTRIBUTE.search(str(error)) if isinstance(error, AttributeError) else None
    return ["", lost[1] if lost else ""]


def _is_artefact(failure: Dict[str, Any], session: Session) -> bool:
    """Return True if a failure may come only from leaving the project's other statements out."""
    top = (failure["missing"] or failure["asked"]).partition(".")[0]
    if top in session.homes or (failure["lacking"] and session.is_own(failure["lacking"])):
        return True
    return not failure["is_about_code"] and any(
        "Placeholder" in failure[part] for part in ("error", "log")
    )


def _condition_at(file: str, line: int) -> str:
    """Return a doubt if this line runs only on some devices, or with some settings."""
    try:
        tree = _parse(file)
    except (OSError, SyntaxError, ValueError):
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and _DEPENDS_ON_THE_RUN.search(ast.dump(node.test)):
            for statement in (*node.body, *node.orelse):
                if statement.lineno <= line <= getattr(statement, "end_lineno", statement.lineno):
                    return "that import depends on the device, the arguments or a variable"
    return ""


@functools.lru_cache(maxsize=None)
def _parse(file: str) -> ast.Module:
    with open(file, "rb") as stream:
        return ast.parse(stream.read(), file)


def _tree_of(job: Job, file: str) -> ast.Module:
    if job["kind"] == "example":
        return ast.parse(str(job["target"]), file)
    return _parse(file)


def _execute(tree: ast.Module, statement: ast.stmt, file: str, names: Dict[str, Any]) -> None:
    """Run one statement of a module, with the module's `__future__` features."""
    part = copy.copy(tree)
    part.body = [each for each in tree.body if getattr(each, "module", "") == "__future__"]
    part.body.append(statement)
    exec(compile(part, file, "exec", dont_inherit=True), names)


def _script_statements(tree: ast.Module) -> List[ast.stmt]:
    """Return a script's statements, with those under its main guard in the guard's place."""
    statements: List[ast.stmt] = []
    for statement in tree.body:
        test = ast.dump(statement.test) if isinstance(statement, ast.If) else ""
        is_guard = test.startswith("Compare(") and "ops=[Eq()]" in test and "'__main__'" in test
        if isinstance(statement, ast.If) and is_guard:
            statements += statement.body
        else:
            statements.append(statement)
    return statements


def _preamble(tree: ast.Module) -> List[ast.stmt]:
    """Return a script's statements up to its last import, and the definitions right after that."""
    statements = _script_statements(tree)
    end = 0
    for index, statement in enumerate(statements):
        first = statement.body[0] if isinstance(statement, ast.Try) else statement
        is_constant = isinstance(statement, ast.Assign) and "Call(" not in ast.dump(statement)
        only_defines = is_constant or isinstance(statement, _DEFINITIONS)
        if isinstance(first, _IMPORTS) or (only_defines and index == end):
            end = index + 1
    return statements[:end]


def _script_module(job: Job) -> types.ModuleType:
    """Return an empty module for a script, as Python makes one before it runs the script."""
    module = types.ModuleType("__main__")
    module.__file__ = _EXAMPLE if job["kind"] == "example" else job["target"]
    if job["kind"] in ("module", "function"):
        name = job["target"].partition(":")[0]
        spec = importlib.util.find_spec(name)
        if spec and job["kind"] == "module" and spec.submodule_search_locations is not None:
            name += ".__main__"
            spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module.__file__, module.__package__, module.__spec__ = spec.origin, spec.parent, spec
    return module


def _load(job: Job) -> None:
    """Import modules, load a console script's function, or run a script's preamble."""
    if job["kind"] == "imports":
        for name in job["target"].split():
            __import__(name)
    elif job["kind"] == "function":
        name, _, attributes = job["target"].partition(":")
        functools.reduce(getattr, attributes.split("."), importlib.import_module(name))
    else:
        _run_preamble(job)


def _run_preamble(job: Job) -> None:
    module = _script_module(job)
    file = sys.argv[0] = str(module.__file__)
    if file.endswith((".so", ".pyc")) or file in ("frozen", "built-in"):
        return
    tree = _tree_of(job, file)
    compile(tree, file, "exec", dont_inherit=True)
    sys.modules["imagebuild_trial"] = sys.modules["__main__"]  # or this script could be freed
    sys.modules["__main__"] = module
    signal.signal(signal.SIGALRM, _stop_work)
    try:
        for statement in _preamble(tree):
            signal.alarm(_STATEMENT_SECONDS)
            _execute(tree, statement, file, vars(module))
    finally:
        signal.alarm(0)


def _stop_work(_: int, frame: Optional[types.FrameType]) -> None:
    for caller, _line in traceback.walk_stack(frame):
        if "importlib._bootstrap" in caller.f_code.co_filename:  # imports may take long
            signal.alarm(_STATEMENT_SECONDS)
            return
    raise AtWork("it starts its work before its last import")


class Placeholder:
    """Stands for whatever is asked of a project's module of which only the imports have run."""


class ImportsOnly:
    """Follows a program's imports, and runs no other statement of the project.

    It finds and loads the project's modules. All others are imported as usual.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loaded: List[str] = []

    def follow(self, job: Job) -> None:
        """Try the imports of a script and of its main function, and leave no module of ours."""
        place = sys.meta_path.index(importlib.machinery.PathFinder)
        sys.meta_path.insert(place, self)
        try:
            module = _script_module(job)
            file = str(module.__file__)
            if job["kind"] in ("file", "example") or file.endswith(".py"):
                tree = _tree_of(job, file)
                statements = _script_statements(tree)
                statements += _main_functions_statements(tree, job)
                self._import_all(tree, statements, file, vars(module))
        except Exception as error:
            self._session.report(error, is_real_run=False)
        finally:
            sys.meta_path.remove(self)
            for name in self._loaded:
                sys.modules.pop(name, None)

    def find_spec(
        self, name: str, path: Any = None, target: object = None
    ) -> Optional[importlib.machinery.ModuleSpec]:
        """Return the spec of a module that is the project's source, with this as its loader."""
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin is None:  # another script may have another folder of this name
            self._forget_if_own(name, spec)
        if spec and str(spec.origin).endswith(".py") and self._session.is_own(str(spec.origin)):
            spec.loader = self  # type: ignore[assignment]
            return spec
        return None

    def create_module(self, spec: object) -> None:
        """Leave making the module to Python."""

    def exec_module(self, module: types.ModuleType) -> None:
        """Run a module's imports, and let it answer for any name that is not a submodule."""

        def stand_in(name: str) -> type:
            folders = vars(module).get("__path__", [])
            if name.startswith("__") and name != "__version__":
                raise AttributeError(name)
            if folders and importlib.machinery.PathFinder.find_spec(name, folders):
                raise AttributeError(name)
            return Placeholder

        self._loaded.append(module.__name__)
        vars(module)["__getattr__"] = stand_in
        tree = _parse(str(module.__file__))
        self._import_all(tree, tree.body, str(module.__file__), vars(module))

    def _forget_if_own(self, name: str, spec: importlib.machinery.ModuleSpec) -> None:
        if all(map(self._session.is_own, spec.submodule_search_locations or ())):
            self._loaded.append(name)

    def _import_all(
        self, tree: ast.Module, statements: List[ast.stmt], file: str, names: Dict[str, Any]
    ) -> None:
        last = max(
            (i for i, each in enumerate(statements) if isinstance(each, _IMPORTS)), default=0
        )
        for statement in statements[: last + 1]:
            if isinstance(statement, _IMPORTS):
                self._find_home(statement)
                try:
                    _execute(tree, statement, file, names)
                except (Exception, SystemExit) as error:
                    self._session.report(error, is_real_run=False)
            elif _supplies_modules(statement):
                self._session.doubt = "it supplies modules of its own as it starts"

    def _find_home(self, statement: ast.stmt) -> None:
        """Put a module's folder on the path, as a statement that was left out may have done."""
        for name in _absolute_imports(statement):
            home = self._session.homes.get(name)
            if home and name not in sys.modules and not importlib.util.find_spec(name):
                sys.path.append(home)


def _absolute_imports(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import):
        for alias in statement.names:
            yield alias.name.partition(".")[0]
    elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        yield statement.module.partition(".")[0]


def _supplies_modules(statement: ast.stmt) -> bool:
    """Return True for a statement that installs a package, or patches or makes up a module."""
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Call):
            called = ast.dump(node.func)
            if re.search(r"attr='modules'|(?i:install|patch)", called):
                return True
            is_program = re.search(r"subprocess|system|run|call", called)
            if is_program and _FETCHES_CODE.search(ast.dump(node)):
                return True
        elif isinstance(node, ast.Assign) and "attr='modules'" in ast.dump(node.targets[0]):
            return True
    return False


def _main_functions_statements(tree: ast.Module, job: Job) -> List[ast.stmt]:
    """Return the statements of a console script's function, or of those that a script calls.

    What comes after a statement that may return is left out.
    """
    called = [job["target"].partition(":")[2]]
    if job["kind"] != "function":
        called = []
        for statement in _script_statements(tree):
            for node in ast.walk(statement) if isinstance(statement, ast.Expr) else ():
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                    called.append(node.func.id)
    statements = []
    for function in tree.body:
        if isinstance(function, _DEFINITIONS[:2]) and function.name in called:
            for statement in function.body:
                if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                    break
                statements.append(statement)
    return statements


def main() -> None:
    """Run the request's jobs."""
    with open(sys.argv[1], encoding="utf-8") as stream:
        request = json.load(stream)
    session = Session(request, sys.argv[2])
    if request["own_paths"] and hasattr(sys, "addaudithook"):
        sys.addaudithook(session.watch_programs)
    for job in request["jobs"]:
        session.run(job)
    os._exit(0)  # frameworks are slow to shut down, and some crash at it


if __name__ == "__main__":
    main()
