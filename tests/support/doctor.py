"""Running `quantum doctor`, and reading what it says."""

from click.testing import CliRunner

from quantum.cli.main import main


class Said:
    def __init__(self, output, status):
        self.output = output
        *lines, _ = output.splitlines()
        self.findings = [(line[:11].strip(), line[13:24].strip(), line[26:]) for line in lines]
        assert status == bool(self.all("failed")), output

    def all(self, verdict):
        return [(check, text) for said, check, text in self.findings if said == verdict]

    def has(self, verdict, check, words):
        """The text of the one such finding."""
        found = [text for name, text in self.all(verdict) if name == check and words in text]
        assert len(found) == 1, self.output
        return found[0]

    def fails(self, check, words):
        """It is the only failure."""
        assert len(self.all("failed")) == 1, self.output
        return self.has("failed", check, words)


def invoke(*words):
    return CliRunner().invoke(main, ["doctor", *map(str, words)], catch_exceptions=False)
