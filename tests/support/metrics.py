import http.client
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families


def http_get(address, path):
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", path)
        return (response := connection.getresponse()).status, response.read().decode()


def scrape(address):
    families = text_string_to_metric_families(http_get(address, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def metric(address, name, **labels):
    return sum(s.value for s in scrape(address) if s.name == f"warmturn_{name}" and labels.items() <= s.labels.items())
