"""One Azure machine's metadata service, Microsoft's certificate host and sign-in, and Resource Manager."""

import base64
import json
import math
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import AuthorityInformationAccessOID

from harness.clouds.common import Answer, Request, StandIn, certificate, pem, pkcs7
from harness.sandbox import Json

TENANT, SUBSCRIPTION, MACHINE = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "abc")
ISSUER = "/pkiops/certs/Issuing%20CA.crt"
CROSS_SIGNED = "/pkiops/certs/Next%20Root%20-%20xsign.crt"
DOCUMENT = "/metadata/attested/document"
GRAPH = "/providers/Microsoft.ResourceGraph/resources"
_GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/shop/providers"
_CA = x509.BasicConstraints(ca=True, path_length=None)


def _issued_at(url: str) -> x509.AuthorityInformationAccess:
    method = AuthorityInformationAccessOID.CA_ISSUERS
    return x509.AuthorityInformationAccess([x509.AccessDescription(method, x509.UniformResourceIdentifier(url))])


class Azure(StandIn):
    def __init__(self) -> None:
        super().__init__()
        self.root = pem(certificate("root", "root", _CA))
        self.intermediate = certificate("issuing", "root", _CA)
        self.signer, self.certificates = "azure", [self.leaf("azure", "issuing")]
        # Laid over each document.
        self.fields: Json = {}
        # Replaces the first with the second in each signed document.
        self.damage = b"", b""
        self.lifetime = timedelta(hours=6)
        self.signature = ""
        self.repeats_document = False
        self.scale_set: str | None = None
        self.tenant = TENANT
        self.issuer_delay = 0
        # How many queries Resource Graph takes in each window, and how many it has turned away.
        self.quota, self.throttled = 15, 0
        self._used, self._window_ends = 0, 0.0

    def leaf(
        self, owner: str, issuer: str, name: str = "westeurope.metadata.azure.com", days: int = 1
    ) -> x509.Certificate:
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        return certificate(owner, issuer, names, _issued_at(self.url + ISSUER), days=days)

    def cross_sign(self) -> None:
        """Moves the intermediate under a root that the system doesn't have, but that its root has signed."""
        self.intermediate = certificate("issuing", "next", _CA, _issued_at(self.url + CROSS_SIGNED))

    def headers_for(self, request: Request) -> dict[str, str]:
        left, seconds = max(self.quota - self._used, 0), max(math.ceil(self._window_ends - time.monotonic()), 0)
        quota = {"x-ms-user-quota-remaining": str(left), "x-ms-user-quota-resets-after": f"00:00:{seconds:02}"}
        return quota if request.path == GRAPH else {}

    def _is_within_quota(self) -> bool:
        if time.monotonic() >= self._window_ends:
            self._used, self._window_ends = 0, time.monotonic() + 5
        self._used += 1
        return self._used <= self.quota

    def answer(self, request: Request) -> Answer:
        granted = {"access_token": "granted", "expires_in": "3599", "token_type": "Bearer"}
        if request.path.startswith("/metadata/"):
            if request.headers["metadata"] != "true" or "api-version" not in request.query:
                return 400, ""
            if request.path == "/metadata/identity/oauth2/token":
                return 200, granted
            if len(request.query["nonce"]) > 32 or not request.query["nonce"].isalnum():
                return 400, ""
            self.signature = self.signature if self.repeats_document else self._attested(request.query["nonce"])
            return 200, {"encoding": "pkcs7", "signature": self.signature}
        if request.path == ISSUER:
            time.sleep(self.issuer_delay)
            return 200, self.intermediate.public_bytes(Encoding.DER)
        if request.path == CROSS_SIGNED:
            return 200, certificate("next", "root", _CA).public_bytes(Encoding.DER)
        if request.path == f"/{TENANT}/oauth2/v2.0/token":
            proof = request.form.get("client_secret") or request.form.get("client_assertion")
            refused = {"error": "invalid_client", "error_description": "AADSTS7000215: Invalid client secret."}
            return (200, granted) if (request.form["client_id"], proof) == ("reader", "s3cret") else (401, refused)
        return self._resources(request) if request.headers["authorization"] == "Bearer granted" else (401, "")

    def _attested(self, nonce: str) -> str:
        now, form = datetime.now(UTC), "%m/%d/%y %H:%M:%S -0000"
        stamps = {"createdOn": now.strftime(form), "expiresOn": (now + self.lifetime).strftime(form)}
        document = {"nonce": nonce, "subscriptionId": SUBSCRIPTION, "timeStamp": stamps, "vmId": MACHINE, "sku": "12"}
        signed = pkcs7(json.dumps(document | self.fields), self.signer, self.certificates, "-noattr")
        return base64.b64encode(signed.replace(*self.damage)).decode()

    def _resources(self, request: Request) -> Answer:
        # Azure doesn't keep the case of a resource's name.
        network = f"{_GROUP}/Microsoft.Network"
        if request.path == f"{network}/networkInterfaces/nic":
            subnet = {"properties": {"subnet": {"id": f"{network}/virtualNetworks/Main/subnets/Front"}}}
            group = {"id": f"{network.upper()}/networkSecurityGroups/Web"}
            return 200, {"properties": {"networkSecurityGroup": group, "ipConfigurations": [subnet]}}
        if request.path != GRAPH:
            return 404, ""
        if not self._is_within_quota():
            self.throttled += 1
            return 429, {"error": {"code": "RateLimiting", "message": "Too many requests."}}
        asked = json.loads(request.body)
        table, place = (
            ("ComputeResources", f"virtualMachineScaleSets/{self.scale_set}/") if self.scale_set else ("Resources", "")
        )
        row = {
            "id": f"{_GROUP}/Microsoft.Compute/{place}virtualMachines/web-1",
            "name": "WEB-1",
            "location": "westeurope",
            "resourceGroup": "shop",
            "tenantId": self.tenant,
            "tags": {"Team": "Shop", "other": "x"},
            "properties": {"networkProfile": {"networkInterfaces": [{"id": f"{network}/networkInterfaces/nic"}]}},
        }
        is_found = asked["query"].split()[0] == table and MACHINE in asked["query"]
        return 200, {"data": [row] if is_found and asked["subscriptions"] == [SUBSCRIPTION] else []}
