import pytest

from gpan.core.errors import redact_url, redacted

SECRETS = {
    **{f"s3://key:a{mark}b@bucket/log.csv?token=x": "s3://bucket/log.csv" for mark in "/+@"},
    **{
        f"postgresql://me:a{marks}b@db/mlflow": "postgresql://..."
        for marks in ("?", "#", "?z/", "/z?", "@z?")
    },
    "postgresql://db?user=me@srv&password=x": "postgresql://db",
    "postgresql://db:5432/mlflow?user=me@srv&password=x": "postgresql://...",
    "postgresql://me:x@db:5432/mlflow?sslmode=require": "postgresql://db:5432/mlflow",
    "https://host/log.csv?owner=me@example.com&token=x": "https://host/log.csv",
    "https://host/log.csv#token=x": "https://host/log.csv",
    "logs/what?.csv": "logs/what?.csv",
}


@pytest.mark.parametrize(("address", "safe"), SECRETS.items())
def test_an_address_loses_its_secrets_alone_and_in_a_sentence(address, safe):
    assert redact_url(address) == safe
    assert redacted(f"{address} failed, as did {address} here") == f"{safe} failed, as did {safe} here"


def test_a_wildcard_in_a_bucket_is_no_query():
    assert redact_url("s3://b/day?.csv?region=eu") == "s3://b/day?.csv"
