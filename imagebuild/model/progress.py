"""How imagebuild tells its caller what it is doing."""

from imagebuild.model.errors import ImagebuildError


class Reporter:
    """Receives progress. This one drops it all: subclass it, and override what you want to see.

    During a build with several jobs, its methods are called from several threads.
    """

    def message(self, text: str) -> None:
        """Receive something that the user should read."""

    def warning(self, text: str) -> None:
        """Receive a warning. By default it goes to `message`."""
        self.message(f"warning: {text}")

    def step(self, image: str, name: str) -> None:
        """Receive the name of the step that an image's build has reached."""

    def detail(self, image: str, text: str) -> None:
        """Receive the latest line of an image's build log."""

    def done(self, image: str) -> None:
        """Receive word that an image's build has ended, in success or in failure."""

    def error(self, error: ImagebuildError) -> None:
        """Receive the error of an image that `push` leaves out before it goes on."""

    def removal(self, name: str) -> None:
        """Receive the name of an image or a folder that `clean` is about to remove."""


SILENT = Reporter()
