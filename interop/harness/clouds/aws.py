"""One EC2 instance's metadata service, and STS, EC2 and IAM, which check each call's signature."""

import hashlib
import hmac
import json
import re
import time
from datetime import UTC, datetime

from harness.clouds.common import Answer, Request, StandIn, certificate, pem, pkcs7, wrapped
from harness.sandbox import Word

ACCOUNT, REGION, INSTANCE = "111122223333", "eu-west-1", "i-0123456789abcdef0"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/teams/web"
LAUNCH = "2026-03-01T10:00:00.000Z"
_TOKEN, _TOKEN_LIFETIME = "imds-session", "x-aws-ec2-metadata-token-ttl-seconds"
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")


def _error(status: int, code: str) -> Answer:
    return status, f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>"


def _interface(card: int, index: int, attached: str) -> str:
    attachment = f"<deviceIndex>{index}</deviceIndex><attachTime>{attached}</attachTime>"
    return f"<item><attachment>{attachment}<networkCardIndex>{card}</networkCardIndex></attachment></item>"


class Aws(StandIn):
    echoed_headers = (_TOKEN_LIFETIME,)

    def __init__(self) -> None:
        super().__init__()
        self.certificate = pem(certificate("aws", "aws"))
        self.document = {
            "accountId": ACCOUNT,
            "architecture": "x86_64",
            "availabilityZone": f"{REGION}a",
            "billingProducts": None,
            "imageId": "ami-0abc",
            "instanceId": INSTANCE,
            "pendingTime": "2026-03-01T10:00:00Z",
            "region": REGION,
            "version": "2017-09-30",
        }
        # Laid over the document after it has been signed.
        self.unsigned: dict[str, str] = {}
        self.signer = "aws"
        self.caller = f"arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/{INSTANCE}"
        self.instance_secret = "secret-of-INSTANCE"
        self.seconds_ahead = 0
        self.assumable = {f"arn:aws:iam::{ACCOUNT}:role/reader"}
        # Access keys whose session has ended. Assuming the role again begins a new one.
        self.expired: set[str] = set()
        self.state = "running"
        self.root_attached = "2026-03-01T10:00:02.000Z"

    def server_environment(self) -> dict[str, Word]:
        credentials = {"AWS_ACCESS_KEY_ID": "SERVER", "AWS_SECRET_ACCESS_KEY": "secret-of-SERVER"}
        endpoints = {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}
        return {"AWS_REGION": "us-east-1", "AWS_MAX_ATTEMPTS": 1, **credentials, **endpoints}

    def signature(self) -> str:
        signer, content = [certificate(self.signer, self.signer)], json.dumps(self.document, indent=2)
        # -stream gives BER with indefinite lengths, as EC2 does.
        return wrapped(pkcs7(content, self.signer, signer, "-stream", "-nocerts"))

    def answer(self, request: Request) -> Answer:
        return self._metadata(request) if request.path.startswith("/latest/") else self._api(request)

    def _metadata(self, request: Request) -> Answer:
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return (200, _TOKEN) if request.headers[_TOKEN_LIFETIME] else (400, "")
        if request.headers["x-aws-ec2-metadata-token"] != _TOKEN:
            return 401, ""
        match request.path.removeprefix("/latest/"):
            case "dynamic/instance-identity/document":
                return 200, json.dumps(self.document | self.unsigned, indent=2)
            case "dynamic/instance-identity/rsa2048":
                return 200, self.signature()
            case "dynamic/instance-identity/signature":
                return 200, wrapped(bytes(128))
            case "meta-data/identity-credentials/ec2/security-credentials/ec2-instance":
                keys = {"AccessKeyId": "INSTANCE", "SecretAccessKey": self.instance_secret, "Token": "a/b+c="}
                return 200, {"Code": "Success", "Type": "AWS-HMAC", **keys}
        return 404, ""

    def _signed_by(self, request: Request) -> str | None:
        """The access key, if the request has a current Signature Version 4."""
        if not (parts := _SIGNATURE.fullmatch(request.headers["authorization"] or "")):
            return None
        access_key, scope, names, signature = parts.groups()
        headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
        body = hashlib.sha256(request.body.encode()).hexdigest()
        canonical = "\n".join([request.method, request.path, "", headers, names, body])
        date, secret = request.headers["x-amz-date"] or "", f"AWS4secret-of-{access_key}".encode()
        to_sign = "\n".join(["AWS4-HMAC-SHA256", date, scope, hashlib.sha256(canonical.encode()).hexdigest()])
        for part in [*scope.split("/"), to_sign]:
            secret = hmac.digest(secret, part.encode(), "sha256")
        signed_at = datetime.strptime(date, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC).timestamp()
        is_current = abs(time.time() + self.seconds_ahead - signed_at) < 900
        return access_key if is_current and secret.hex() == signature else None

    def _api(self, request: Request) -> Answer:
        form = request.form
        match self._signed_by(request), form.get("Action"):
            case None, _:
                return _error(403, "SignatureDoesNotMatch")
            case access_key, action if access_key in self.expired:
                return _error(400, "RequestExpired") if action == "DescribeInstances" else _error(403, "ExpiredToken")
            case "INSTANCE", "GetCallerIdentity":
                result = f"<GetCallerIdentityResult><Arn>{self.caller}</Arn></GetCallerIdentityResult>"
                return 200, f"<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>"
            case "SERVER", "AssumeRole" if form["RoleArn"] in self.assumable:
                self.expired.discard("READER")
                return (
                    200,
                    """<AssumeRoleResponse><AssumeRoleResult><Credentials>
                    <AccessKeyId>READER</AccessKeyId><SecretAccessKey>secret-of-READER</SecretAccessKey>
                    <SessionToken>t</SessionToken><Expiration>2099-01-01T00:00:00Z</Expiration>
                </Credentials></AssumeRoleResult></AssumeRoleResponse>""",
                )
            case "SERVER" | "READER", "DescribeInstances":
                return (
                    (200, self._described())
                    if form["InstanceId.1"] == INSTANCE
                    else _error(400, "InvalidInstanceID.NotFound")
                )
            case "SERVER" | "READER", "GetInstanceProfile" if form["InstanceProfileName"] == "web":
                return (
                    200,
                    f"""<GetInstanceProfileResponse><GetInstanceProfileResult><InstanceProfile>
                    <Roles><member><Path>/teams/</Path><Arn>{ROLE}</Arn></member></Roles><Path>/teams/a/</Path>
                </InstanceProfile></GetInstanceProfileResult></GetInstanceProfileResponse>""",
                )
        return _error(403, "AccessDenied")

    def _described(self) -> str:
        later = "2026-09-01T00:00:00.000Z"
        return f"""<?xml version="1.0" encoding="UTF-8"?>
        <DescribeInstancesResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">
          <reservationSet><item><ownerId>{self.document["accountId"]}</ownerId><groupSet/><instancesSet><item>
            <instanceId>{INSTANCE}</instanceId>
            <instanceState><code>16</code><name>{self.state}</name></instanceState>
            <groupSet><item><groupId>sg-1</groupId><groupName>web &amp; db</groupName></item></groupSet>
            <rootDeviceType>ebs</rootDeviceType><rootDeviceName>/dev/xvda</rootDeviceName>
            <blockDeviceMapping>
              <item><deviceName>/dev/xvdb</deviceName><ebs><attachTime>{later}</attachTime></ebs></item>
              <item><deviceName>/dev/xvda</deviceName><ebs><attachTime>{self.root_attached}</attachTime></ebs></item>
            </blockDeviceMapping>
            <tagSet><item><key>team</key><value>a:b</value></item><item><key>bare</key><value/></item></tagSet>
            <networkInterfaceSet>
              {_interface(0, 1, later)}{_interface(1, 0, later)}{_interface(0, 0, LAUNCH)}
            </networkInterfaceSet>
            <iamInstanceProfile><arn>arn:aws:iam::{ACCOUNT}:instance-profile/teams/a/web</arn></iamInstanceProfile>
          </item></instancesSet></item></reservationSet>
        </DescribeInstancesResponse>"""
