"""Export the package from its notebooks, as `nbdev_export` does, unless that would do harm.

This is no notebook and imports nothing from the package, so that it works when that is broken.
"""

import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# `dvc exp run --temp` works in a copy, whose files have lost their times.
CHECKOUT = Path(os.environ.get("DVC_ROOT", "."))
RECORD = Path(".dvc/tmp/exported.json")  # the hashes of all files, after the last export
REPLACED = Path(".dvc/tmp/replaced")


def notebooks() -> list[Path]:
    """Those that nbdev exports."""
    paths = sorted(Path("nbs/api").rglob("*.ipynb"))
    return [path for path in paths if not any(part[0] in "._" for part in path.parts)]


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def digests() -> dict[str, str]:
    paths = [Path("settings.ini"), *notebooks(), *Path("tffas").rglob("*.py")]
    return {str(path): digest(path) for path in paths}


def code_cells(notebook: Path) -> list[str]:
    """The code of a notebook, whose exported cells must be Python."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        for source in code:
            if re.search(r"^#\s*\|\s*export", source, re.MULTILINE):
                ast.parse(source)
    except SyntaxError as error:
        sys.exit(f"error: {notebook}: {error.msg}, at `{(error.text or '').strip()}`")
    except ValueError as error:
        sys.exit(f"error: {notebook} is not a notebook ({error})")
    return code


def notebooks_by_module() -> dict[Path, Path]:
    """Stop if two notebooks name the same module, since nbdev would keep the last in silence."""
    found: dict[Path, Path] = {}
    for notebook in notebooks():
        code = "\n".join(code_cells(notebook))
        if named := re.search(r"^#\s*\|\s*default_exp:?\s+(\S+)", code, re.MULTILINE):
            module = Path("tffas", named[1].replace(".", "/") + ".py")
            if found.setdefault(module, notebook) != notebook:
                sys.exit(
                    f"error: {found[module]} and {notebook} both export {module}. "
                    "Move one out of nbs/api, or change its `default_exp`"
                )
    return found


def export_into(draft: Path, sources: dict[Path, Path]) -> None:
    """Export into a copy of the project, and see that the pipeline can start from it."""
    for folder in filter(Path.exists, map(Path, ["nbs/api", "tffas"])):
        shutil.copytree(folder, draft / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy("settings.ini", draft)
    nbdev_export = Path(sys.executable).with_name("nbdev_export")
    subprocess.run([nbdev_export, "--path", "nbs/api"], cwd=draft, check=True)
    command = [sys.executable, "-c", "import tffas.pipeline.stage"]
    started = subprocess.run(command, cwd=draft, capture_output=True, text=True)
    if started.returncode:
        frames = re.findall(r'File ".*/(tffas/.*?\.py)"', started.stderr)
        place = sources.get(Path(frames[-1]), frames[-1]) if frames else "nbs/api"
        sys.exit(f"error: {place}: {started.stderr.splitlines()[-1]}")


def keep_edits(module: Path, notebook: Path) -> None:
    """Stop at a module that was edited by hand, or keep a copy of one that may have been."""
    original, record = CHECKOUT / module, CHECKOUT / RECORD
    ours = json.loads(record.read_text()).get(str(module)) if record.exists() else None
    if not module.exists() or digest(module) == ours or digest(module) != digest(original):
        return
    sources = filter(Path.exists, [CHECKOUT / notebook, CHECKOUT / "settings.ini"])
    if original.stat().st_mtime > max(path.stat().st_mtime for path in sources):
        sys.exit(
            f"error: {module} was edited by hand. `nbdev_update --fname {module}` carries the "
            f"edit into {notebook}, and `nbdev_export` discards it"
        )
    (REPLACED / module).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(module, REPLACED / module)
    print(f"{module} is exported anew; its old text is in {REPLACED / module}", file=sys.stderr)


def main() -> None:
    if RECORD.exists() and json.loads(RECORD.read_text()) == digests():
        return
    sources, before = notebooks_by_module(), digests()
    with tempfile.TemporaryDirectory() as folder:
        export_into(draft := Path(folder), sources)
        fresh = {path.relative_to(draft): digest(path) for path in draft.glob("tffas/**/*.py")}
        changed = sorted(module for module in fresh if fresh[module] != digest(module))
        for module in changed:
            if module in sources:
                keep_edits(module, sources[module])
        for module in changed:
            module.parent.mkdir(exist_ok=True)
            shutil.copyfile(draft / module, module)
    RECORD.parent.mkdir(parents=True, exist_ok=True)
    RECORD.write_text(json.dumps(before | {str(module): fresh[module] for module in fresh}))


if __name__ == "__main__":
    main()
