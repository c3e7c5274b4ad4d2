"""schemathesis sends what /openapi.json allows, and what it does not, to a real server."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.api.conftest import ADMIN_KEY, bearer

pytestmark = pytest.mark.slow

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
UNLOADING = ("/api/v1/model", "/v1/internal/model/unload")  # these go last, as then the rest would be a 503
EXAMPLES = 10


def test_no_request_is_a_server_error_and_replies_match_the_schema(keyed_server):
    schema = schemathesis.openapi.from_dict(keyed_server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    succeeded = set()

    def fuzz(operation, mode):
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            response = case.call(base_url=keyed_server.url, headers=bearer(ADMIN_KEY), timeout=120)
            case.validate_response(response, checks=CHECKS)
            if response.status_code == 200:
                succeeded.add(operation.path)

        send()

    try:
        for operation in sorted(operations, key=lambda each: each.path in UNLOADING):
            fuzz(operation, schemathesis.GenerationMode.POSITIVE)
            if operation.body:
                fuzz(operation, schemathesis.GenerationMode.NEGATIVE)
    finally:
        keyed_server.http.post("/v1/internal/model/load", json={"model_name": "first"})
    assert {"/v1/completions", "/api/v1/generate", "/v1/internal/logits"} <= succeeded
