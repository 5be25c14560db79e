"""Reading a server's metrics as Prometheus does."""

from http.client import HTTPConnection
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, url, token):
        connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
        try:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            self.text = response.read().decode()
        finally:
            connection.close()
        assert response.status == 200, self.text
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        self.families = [*text_string_to_metric_families(self.text)]
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        found = [
            each.value
            for each in self.samples
            if each.name == f"quantum_{name}" and labels.items() <= each.labels.items()
        ]
        return sum(found) if found else None

    @property
    def series(self):
        return {(each.name, *each.labels.values()) for each in self.samples}
