import time

import pytest
from click.testing import CliRunner

import raydata_stats as rs
from raydata_stats.cli import main


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, code=0, **options):
        result = CliRunner().invoke(
            main, [str(each) for each in arguments], catch_exceptions=False, **options
        )
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture(scope="session")
def odd_tag():
    return "<script>document.title='ran'</script>[bold]\x1b[2J\""


@pytest.fixture(scope="module")
def finished(tmp_path_factory, odd_tag):
    """An aggregator with one input-bound run on actors, and the file that it saved its state to."""

    def fetch(number):
        time.sleep(0.02)
        return number

    path = tmp_path_factory.mktemp("state") / "stats.json"
    stats = rs.StatsAggregator("cli-digits", path=path)
    dataset = rs.Dataset.range(120).filter(lambda x: x % 3 == 0).map(fetch)
    with iter(dataset.prefetch(2).apply(rs.latency_stats("wait"))) as iterator:
        stats.subscribe(iterator, tag="train", rank=0)
        assert len(list(iterator)) == 40
    with iter(rs.Dataset.range(3).map(abs, name=odd_tag).apply(rs.latency_stats("wait"))) as iterator:
        stats.subscribe(iterator, tag=odd_tag)
        assert len(list(iterator)) == 3
    stats.flush()
    yield stats, path
    stats.delete()
