"""Roles and approvals."""

import json

from harness.reader import Reader, follows


@follows("docs/roles.md")
def roles(reader: Reader) -> None:
    reader.domain()
    for holder in "deploy/payments", "people/alice", "people/bob":
        reader.entry(holder)
    reader.until("proposal show")
    reader.fill("PROPOSAL", json.loads(reader.sh("bonafide proposal list --output json"))[0]["id"])
    assert '+ selectors = ["k8s:ns:shop"]' in reader.finish()
    assert "ns/shop/web" in reader.sh("bonafide entry list")
