"""promtool reads the monitoring folder, and each alert fires for its own fault and for no other."""

import json
import re
import shutil
import subprocess

import pytest

from tests.host.deploy.prometheus import DASHBOARD_QUERIES, MONITORING, program


def steady(step, then=None):
    """A sample every 15 s: an hour and a half at one pace, and 45 minutes at another."""
    then = step if then is None else then
    return f"0+{step}x359 {360 * step}+{then}x180"


ANSWERED = 'http_requests_total{handler="/v1/chat/completions",status="2xx"}'
HEALTHY = {
    "up": "1x540",
    'kiln_feature_active{feature="fused-decode",rank="0"}': "1x540",
    "vllm:num_requests_running": "8x540",
    "vllm:num_requests_waiting": "0x540",
    "vllm:kv_cache_usage_perc": "0.98x540",
    "vllm:generation_tokens_total": steady(4400),
    "vllm:num_preemptions_total": "3x540",
    "vllm:prefix_cache_queries_total": steady(700_000),
    "vllm:prefix_cache_hits_total": steady(680_000),
    "vllm:spec_decode_num_draft_tokens_total": steady(4400),
    "vllm:spec_decode_num_accepted_tokens_total": steady(2900),
    ANSWERED: steady(8),
}
NO_TOKENS = {"vllm:generation_tokens_total": steady(4400, 0)}
IDLE = NO_TOKENS | {"vllm:num_requests_running": "0x540", ANSWERED: steady(8, 0)}
CASES = {
    "healthy": ({}, None),
    "idle": (IDLE, None),
    "idle, and asked without a key": (IDLE | {ANSWERED.replace("2xx", "4xx"): steady(1)}, None),
    "a long prompt": (NO_TOKENS | {"vllm:kv_cache_usage_perc": "0+0.001x540"}, None),
    "few prompts, all new": (
        {
            "vllm:prefix_cache_queries_total": steady(700_000, 10),
            "vllm:prefix_cache_hits_total": steady(680_000, 0),
        },
        None,
    ),
    "down": (NO_TOKENS | {"up": "1x360 0x180"}, "KilnDown"),
    "no target": (dict.fromkeys(HEALTHY), "KilnDown"),
    "wedged while busy": (NO_TOKENS | {ANSWERED: steady(8, 0)}, "KilnWedged"),
    "wedged while idle": (IDLE | {ANSWERED: steady(8, 1)}, "KilnWedged"),
    "inactive": ({'kiln_feature_active{feature="fused-decode",rank="3"}': "0x540"}, "KilnFeatureInactive"),
    "preempting": ({"vllm:num_preemptions_total": "3x530 4x10"}, "KilnPreemptions"),
    "cache misses": ({"vllm:prefix_cache_hits_total": steady(680_000, 400_000)}, "KilnPrefixCacheHitsFell"),
    "poor drafts": (
        {"vllm:spec_decode_num_accepted_tokens_total": steady(2900, 1500)},
        "KilnDraftAcceptanceFell",
    ),
}


def promtool(*words):
    done = subprocess.run([program("promtool"), *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def labelled(series):
    name, _, labels = series.partition("{")
    return f'{name}{{job="kiln",instance="gpu1:8000",{labels or "}"}'


@pytest.mark.parametrize("case", CASES)
def test_a_fault_fires_its_own_alert_alone(case, tmp_path):
    changes, alert = CASES[case]
    series = [
        {"series": labelled(name), "values": each} for name, each in (HEALTHY | changes).items() if each
    ]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "134m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    tests = [{"interval": "15s", "input_series": series, "promql_expr_test": [firing]}]
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(MONITORING / "rules.yml")], "tests": tests})
    )
    promtool("test", "rules", tmp_path / "test.yml")


def test_every_alert_has_a_case():
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "rules.yml").read_text())
    assert {None, *alerts} == {alert for _, alert in CASES.values()}


def test_the_configurations_and_the_dashboards_queries_are_valid(tmp_path):
    # Debian builds Prometheus without discovery in Kubernetes.
    cluster = shutil.copytree(MONITORING, tmp_path / "copy") / "prometheus-kubernetes.yml"
    cluster.write_text(
        re.sub(r"kubernetes_sd_configs:\s+- role: pod", "static_configs: []", cluster.read_text())
    )
    promtool("check", "config", MONITORING / "prometheus.yml", cluster)
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(DASHBOARD_QUERIES)]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yml")
