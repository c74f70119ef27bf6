"""Outputs on S3, through s3fs, against a moto server that the test starts on loopback."""

import os
import re
import threading

import pytest

import lightning_distplug as dp
from tests.outputs.support import embed, embedded, numbers, write
from tests.ranks import run_ranks
from tests.same import assert_same

NAMES = ["run[1]*?", "run1ab"]  # as a pattern, the first matches the second


@pytest.fixture
def s3(tmp_path):
    """Yield a client, and the requests that were refused. The role of all others may only use keys under `mine/`."""
    for name in [name for name in os.environ if re.match(r"AWS_|FSSPEC_|S3FS_|\w+_proxy$", name, re.IGNORECASE)]:
        del os.environ[name]
    os.environ.update(dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(tmp_path / "none")))
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", BOTO_CONFIG=str(tmp_path / "none"))

    import boto3
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    s3_backends.reset()  # moto keeps its buckets in this process, from one test to the next
    moto, refused = create_backend_app("s3"), []

    def limited(environment, respond):
        request = Request(environment)
        key = request.path.removeprefix("/bucket").lstrip("/") or request.args.get("prefix", "")
        if key.startswith("mine/") or "Credential=owner/" in request.headers.get("Authorization", ""):
            return moto(environment, respond)
        refused.append((request.method, request.full_path))
        return Response("<Error><Code>AccessDenied</Code></Error>", 403)(environment, respond)

    server = make_server("127.0.0.1", 0, limited, threaded=True)
    endpoint = os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.port}"
    serving = threading.Thread(target=server.serve_forever)
    serving.start()
    try:
        owner = boto3.Session("owner", "dummy").client("s3", endpoint_url=endpoint)
        owner.create_bucket(Bucket="bucket")
        yield owner, refused
    finally:
        server.shutdown()
        serving.join()
        server.server_close()


@pytest.mark.slow
def test_a_role_that_is_limited_to_a_prefix_writes_and_resumes_under_names_like_patterns(s3):
    def work():
        import fsspec.config

        fsspec.config.conf["s3"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "key": "dummy", "secret": "dummy"}
        for count, name in reversed(list(enumerate(NAMES, 9))):
            url = f"s3://bucket/mine/{name}"
            write(url, embed, numbers(count), trainer={"limit_predict_batches": 1})
            assert sorted(dp.gather(write(url, embed, numbers(count), resume=True))) == [*range(8, count)]
        return [dp.read_outputs(f"s3://bucket/mine/{name}") for name in NAMES]

    owner, refused = s3
    assert_same(run_ranks(2, work, deadline=240), [[[embedded(count)] for count in (9, 10)]] * 2)
    keys = [each["Key"].split("/") for each in owner.list_objects_v2(Bucket="bucket")["Contents"]]
    assert {key[1] for key in keys} == set(NAMES)
    assert {re.split("[-.]", key[2].lstrip("."))[0] for key in keys} == {"part", "outputs", "claims"}
    assert refused == []
