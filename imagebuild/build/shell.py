"""Opens a shell in an image, at the point where its build failed."""

from imagebuild.build.commands import ShellEnded
from imagebuild.build.logs import open_log
from imagebuild.build.secrets import require_secrets
from imagebuild.build.session import BuildSession
from imagebuild.engine.ledger import record
from imagebuild.engine.sandbox import Command, NotStartedError
from imagebuild.model.errors import InputError
from imagebuild.model.progress import Reporter
from imagebuild.model.recipe import Recipe

_SHELL = ("/bin/sh", "-c", 'exec "$(command -v bash || echo sh)"')


def open_shell(
    recipe: Recipe, session: BuildSession, command: tuple[str, ...], reporter: Reporter
) -> int:
    """Run a shell or a command where a build fails, or else in its image. Return its status."""
    arguments = command or _SHELL
    require_secrets([recipe.cell])
    try:
        with open_log(session.plan.folder, f"{recipe.id}.shell", reporter) as log:
            session.start_layers(recipe)
            image = session.make_image(recipe, log, shell=arguments)
        record(image.id, session.plan.file)
        reporter.message("No step fails, so this is the whole image.")
        whole = Command(arguments, network=True, shm_size=recipe.cell.needs.shm_size)
        return session.backend.sandbox.run_interactively(image, whole)
    except ShellEnded as ended:
        return ended.status
    except NotStartedError as refusal:
        raise InputError(f"{arguments[0]} did not start: {refusal}", "Check the command.") from None
