"""An S3 server on 127.0.0.1, with a bucket named corpus."""

import boto3
import pytest
import s3fs
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from tests.sources.web import serving


@pytest.fixture(scope="module")
def server():
    """moto's S3 server, which counts what it is asked and sends, and answers with the status that `refuse` gives."""
    application = create_backend_app("s3")

    def counted(environment, start_response):
        request = (environment["REQUEST_METHOD"], environment["PATH_INFO"])
        running.requests.append(request)
        if status := running.refuse(*request):
            environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Refused", [("Content-Length", "0")])
            return
        for block in application(environment, start_response):
            running.sent += len(block)
            yield block

    with serving(make_server("127.0.0.1", 0, counted, threaded=True)) as running:
        running.sent = 0
        yield running


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    server.requests, server.refuse = [], lambda method, path: None
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.Session().client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="corpus")
    client.put = lambda key, body, **options: client.put_object(Bucket="corpus", Key=key, Body=body, **options)
    return client
