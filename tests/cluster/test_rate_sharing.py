"""A gateway's reports, with the call to Ray's actor replaced by one that can fail or hang."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from sayso.server import keys
from tests.scripted import until


@pytest.fixture
async def cluster(monkeypatch):
    from sayso_cluster.gateway import rate_sharing

    this = SimpleNamespace(reports=[], is_up=threading.Event(), error=None, totals=rate_sharing.RateTotals())
    this.is_up.set()

    def send(self, report):
        this.reports.append(report)
        this.is_up.wait(30)
        if this.error:
            raise this.error
        return this.totals.add(str(id(self)), report)

    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="a"), app_name="sayso")
    monkeypatch.setattr(rate_sharing.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(rate_sharing.RateSharing, "_send", send)
    monkeypatch.setattr(rate_sharing, "REPORT_SECONDS", 0.01)
    monkeypatch.setenv(keys.VARIABLE, "first-secret rate=0.001,second-secret rate=0.001")
    this.gateways = [keys.Keys(None, keys.from_environment()) for _ in range(2)]
    this.sharing = [rate_sharing.RateSharing(each) for each in this.gateways]
    yield this
    this.is_up.set()


async def more_reports(cluster):
    count = len(cluster.reports)
    await until(lambda: len(cluster.reports) > count + 20)


async def test_what_one_gateway_takes_the_other_refuses_also_after_a_failure_and_no_key_travels(cluster, caplog):
    cluster.error = ConnectionError("The actor has died.")
    await more_reports(cluster)
    assert caplog.text.count("The actor has died.") == 2
    cluster.error = None
    await more_reports(cluster)

    one, other = cluster.gateways
    assert not one.refusal(key := one.check("first-secret"))
    await more_reports(cluster)
    assert other.refusal(key) and not other.refusal(other.check("second-secret"))
    assert "secret" not in (sent := repr(cluster.reports)) and key.digest.hex()[:16] not in sent and key.tenant in sent


async def test_while_a_call_hangs_requests_are_decided_and_no_reports_pile_up(cluster):
    cluster.is_up.clear()
    count, (one, _) = len(cluster.reports), cluster.gateways
    await asyncio.sleep(0.2)
    assert not one.refusal(key := one.check("first-secret")) and one.refusal(key)
    assert len(cluster.reports) <= count + 2
